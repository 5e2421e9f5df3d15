import io
import struct
import tarfile
import zlib

import numpy as np
import pytest
from PIL import Image

from k3train.data.prepare.records import Frame, Media
from k3train.data.prepare.vision.images import preprocess
from tests.support.corpora import all_tokens, noise, prepare, write_jsonl
from tests.support.image_samples import EOS, piece


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def seen(data, max_patches=65536):
    """Returns the image that the vision tower gets, put together again from its patches."""
    (group,) = preprocess(Media([Frame("x", lambda: data)], False), max_patches)
    item = group.item
    _, rows, columns = item.grid
    return item.patches.reshape(rows, columns, 3, 14, 14).transpose(0, 3, 1, 4, 2).reshape(14 * rows, 14 * columns, 3)


def test_padding_and_shrinking():
    image = noise(30, 20)
    assert np.array_equal(seen(encoded(image)), np.pad(np.asarray(image), ((0, 8), (0, 26), (0, 0))))
    large = noise(224, 112)
    assert np.array_equal(seen(encoded(large), 32), np.asarray(large.resize((112, 56), Image.Resampling.BICUBIC)))
    assert seen(encoded(noise(14336, 1))).shape == (28, 7168, 3)


def test_every_kind_of_image_is_read_as_a_viewer_shows_it():
    image = noise(28, 56)
    grey = image.convert("L")
    palette = image.quantize(16)
    assert np.array_equal(seen(encoded(grey)), np.asarray(grey.convert("RGB")))
    assert np.array_equal(seen(encoded(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257))), seen(encoded(grey)))
    assert np.array_equal(seen(encoded(palette, "GIF")), np.asarray(palette.convert("RGB")))
    assert (
        np.abs(seen(encoded(Image.new("CMYK", (28, 28), (0, 255, 255, 0)), "JPEG")).astype(int) - (255, 0, 0)).max() < 3
    )
    exif = Image.Exif()
    exif[0x0112] = 6
    assert np.array_equal(seen(encoded(image.transpose(Image.Transpose.ROTATE_90), exif=exif)), np.asarray(image))


@pytest.mark.parametrize(
    "data",
    [encoded(Image.new("RGBA", (28, 28))), encoded(Image.new("P", (28, 28)), transparency=0)],
    ids=["alpha", "palette"],
)
def test_transparency_shows_the_chessboard(data):
    assert seen(data)[[0, 7, 8, 8], [0, 8, 7, 8], 0].tolist() == [255, 180, 180, 255]


def test_the_forms_of_an_interleaved_record(tmp_path):
    noise(56, 28).save(tmp_path / "a.png")
    forms = [
        {"text": "x<image>y", "images": ["a.png"]},
        {"text": "x<image>y", "image": str(tmp_path / "a.png")},
        {"texts": ["x", None, "y"], "images": [None, "./a.png", None]},
        {"content": [{"type": "text", "text": "x"}, {"type": "image_url", "image_url": {"url": "a.png"}}, "y"]},
    ]
    corpus = write_jsonl(tmp_path / "a.jsonl", forms)
    dataset = prepare(corpus, tmp_path / "out")
    assert all_tokens(dataset) == [*b"x", *piece("image 56x28", 2), *b"y", EOS] * 4
    assert [position for position, _ in dataset.items(15, 60)] == [14, 33, 52]
    assert prepare(corpus, tmp_path / "text", images=False).manifest.media == 0


def test_a_video_is_grouped_by_four_frames(tmp_path):
    for number in range(6):
        noise(28, 28, number).save(tmp_path / f"{number}.png")
    dataset = prepare(
        write_jsonl(tmp_path / "a.jsonl", [{"text": "z", "video": [f"{n}.png" for n in range(6)]}]), tmp_path / "out"
    )
    assert all_tokens(dataset) == [*piece("video 28x28", 1) * 2, *b"z", EOS]
    items = [item for _, item in dataset.items(0, 30)]
    assert [item.grid for item in items] == [(4, 2, 2), (2, 2, 2)]
    assert np.array_equal(items[1].patches[4], np.asarray(noise(28, 28, 5))[:14, :14].transpose(2, 0, 1))


def test_webdataset_shards(tmp_path):
    image = encoded(noise(28, 28))
    members = {"d/1.PNG": image, "d/1.txt": b"one\r\n", "d/1.json": b'{"url": "u"}', "2.a.png": image}
    members |= {"2.json": b'{"text": "x<image>", "images": ["a.png"]}', "3.png": b"oops", "3.txt": b"three"}
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    with pytest.raises(ValueError, match=r"a.tar, sample 3: 3.png is not an image"):
        prepare(tmp_path / "a.tar", tmp_path / "out")
    image = piece("image 28x28", 1)
    assert all_tokens(prepare(tmp_path / "a.tar", tmp_path / "out", skip_bad=True)) == [
        *image,
        *b"one",
        EOS,
        *b"x",
        *image,
        EOS,
    ]
    with tarfile.open(tmp_path / "a.tar") as archive:
        cut = archive.getmember("2.a.png").offset
    (tmp_path / "cut.tar").write_bytes((tmp_path / "a.tar").read_bytes()[:cut])
    with pytest.raises(ValueError, match=r"cut short"):
        prepare(tmp_path / "cut.tar", tmp_path / "cut")


def claims_to_be(side):
    data = encoded(noise(1, 1))
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("data", "text", "message"),
    [
        (None, "<image>", "the image a.png does not exist"),
        (encoded(noise(99, 99))[:-9000], "<image>", "the image a.png cannot be read"),
        (claims_to_be(12000), "<image>", "a.png has more than the limit"),
        (claims_to_be(100000), "<image>", "a.png has more than the limit"),
        (encoded(noise(9, 9)), "<image><image>", "the text has 2 placeholders for 1"),
    ],
    ids=range(5),
)
def test_a_broken_image_names_its_file_and_line(data, text, message, tmp_path):
    if data:
        (tmp_path / "a.png").write_bytes(data)
    corpus = write_jsonl(tmp_path / "a.jsonl", ["fine", {"text": text, "image": "a.png"}])
    with pytest.raises(ValueError, match=f"a.jsonl:2: {message}"):
        prepare(corpus, tmp_path / "out")
    assert prepare(corpus, tmp_path / "out", skip_bad=True).manifest.skipped == 1
