import base64
import struct
import tarfile
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

from tests.support.chats import assistant, conversations, user
from tests.support.corpora import all_tokens, noise, prepare, write_jsonl, write_video
from tests.support.image_samples import EOS, piece


def greys(count, size=(28, 28)):
    """Frames that show their own numbers."""
    return (Image.new("RGB", size, (number * 4 % 256,) * 3) for number in range(count))


def prepared(folder, name, **options):
    return prepare(write_jsonl(folder / "a.jsonl", [{"text": "<video>z", "video": name}]), folder / "out", **options)


def frame_numbers(dataset):
    items = [item for _, item in dataset.items(0, dataset.manifest.tokens)]
    return [[round(frame.mean() / 4) for frame in item.patches.reshape(item.grid[0], -1)] for item in items]


@pytest.mark.parametrize(
    ("name", "codec", "rate", "count", "groups", "times"),
    [
        ("a.mp4", "libx264", 24, 28, [[0, 3, 6, 9], [12, 15, 18, 21], [24, 27]], ["00.000", "00.500", "01.000"]),
        ("A.WEBM", "libvpx-vp9", 30, 20, [[0, 4, 8, 12], [15, 19]], ["00.000", "00.500"]),
        ("a.mkv", "libx264", Fraction(30000, 1001), 16, [[0, 4, 8, 12], [15]], ["00.000", "00.501"]),
        ("a.mov", "libx264", 2, 5, [[0, 1, 2, 3], [4]], ["00.000", "02.000"]),
    ],
)
def test_eight_frames_a_second_in_groups_of_four_with_their_times(name, codec, rate, count, groups, times, tmp_path):
    write_video(tmp_path / name, greys(count), rate, codec)
    dataset = prepared(tmp_path, name)
    assert frame_numbers(dataset) == groups
    pieces = [token for time in times for token in (*f"00:00:{time}".encode(), *piece("video 28x28", 1))]
    assert all_tokens(dataset) == [*pieces, *b"z", EOS]


def test_a_video_has_the_patches_of_its_frames_as_images(tmp_path):
    frames = [noise(112, 56, seed) for seed in range(5)]
    for number, frame in enumerate(frames):
        frame.save(tmp_path / f"{number}.png")
    write_video(tmp_path / "a.mp4", frames)
    records = [{"text": "", "video": "a.mp4"}, {"text": "", "video": [f"{number}.png" for number in range(5)]}]
    dataset = prepare(write_jsonl(tmp_path / "a.jsonl", records), tmp_path / "out", max_patches=8)
    items = [item for _, item in dataset.items(0, dataset.manifest.tokens)]
    assert [item.grid for item in items] == [(4, 2, 4), (1, 2, 4)] * 2
    assert all(np.array_equal(ours.patches, theirs.patches) for ours, theirs in zip(items[:2], items[2:], strict=True))


def test_a_video_is_turned_and_stretched_as_a_player_shows_it(tmp_path):
    frame = Image.new("RGB", (28, 28))
    frame.paste((255, 255, 255), (0, 0, 14, 28))
    data = write_video(tmp_path / "a.mp4", [frame], sample_aspect_ratio=Fraction(2)).read_bytes()
    # A phone's mark for a quarter turn clockwise, in the track's matrix.
    upright = struct.pack(">9i", 1 << 16, 0, 0, 0, 1 << 16, 0, 0, 0, 1 << 30)
    before, _, after = data.rpartition(upright)
    (tmp_path / "a.mp4").write_bytes(before + struct.pack(">9i", 0, 1 << 16, 0, -1 << 16, 0, 0, 0, 0, 1 << 30) + after)
    dataset = prepared(tmp_path, "a.mp4")
    ((_, item),) = dataset.items(0, dataset.manifest.tokens)
    assert b"video 28x56" in bytes(all_tokens(dataset))
    assert (item.patches.reshape(4, -1).mean(1) > 127).tolist() == [True, True, False, False]


def test_every_place_where_a_record_can_have_a_video(tmp_path):
    video = write_video(tmp_path / "1.mp4", greys(2))
    url = "data:video/mp4;base64," + base64.b64encode(video.read_bytes()).decode()
    contents = [
        ("<video>Hi", {"videos": ["1.mp4"]}),
        ("<image>Hi", {"video": "1.mp4"}),
        ([{"type": "video"}, "Hi"], {"video": {"path": "1.mp4", "bytes": None}}),
        ([{"type": "video_url", "video_url": {"url": url}}, "Hi"], {}),
    ]
    records = [{"messages": [user(content), assistant("Yo")], **more} for content, more in contents]
    found = conversations(prepare(write_jsonl(tmp_path / "a.jsonl", records), tmp_path / "out"))
    assert len(found) == 4 and len(set(found)) == 1 and "›00:00:00.000<|media_begin|>video 28x28" in found[0]
    (tmp_path / "1.txt").write_text("z")
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        for name in ("1.mp4", "1.txt"):
            archive.add(tmp_path / name, name)
    assert frame_numbers(prepare(tmp_path / "a.tar", tmp_path / "tar")) == [[0, 1]]


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("a.mp4", lambda data: data[: len(data) // 2], "a.mp4 is not a whole video"),
        ("a.mkv", lambda data: data[: len(data) // 2], r"a.mkv is (damaged or )?cut short"),
        ("a.mp4", lambda _: b"ffconcat version 1.0\nfile good.mp4\n", "a.mp4 is not a whole video"),
        ("a.mp4", None, "the video a.mp4 does not exist"),
    ],
    ids=["mp4", "mkv", "playlist", "missing"],
)
def test_a_broken_video_is_named_or_skipped_whole(name, damage, message, tmp_path):
    write_video(tmp_path / "good.mp4", greys(1))
    file = write_video(tmp_path / name, (noise(28, 28, seed) for seed in range(40)))
    if damage:
        file.write_bytes(damage(file.read_bytes()))
    else:
        file.unlink()
    corpus = write_jsonl(tmp_path / "a.jsonl", [{"text": "a", "video": video} for video in (name, "good.mp4")])
    with pytest.raises(ValueError, match=f"a.jsonl:1: {message}"):
        prepare(corpus, tmp_path / "out")
    assert frame_numbers(prepare(corpus, tmp_path / "out", skip_bad=True)) == [[0]]


def test_memory_does_not_grow_with_a_videos_length(tmp_path):
    peaks = []
    for count in (8, 40, 400):
        folder = tmp_path / str(count)
        folder.mkdir()
        write_video(folder / "a.mp4", greys(count, (224, 224)))
        tracemalloc.start()
        assert prepared(folder, "a.mp4").manifest.media == count // 4
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 360 * 224 * 224 * 3 / 20
