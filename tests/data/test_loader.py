import shutil

import numpy as np
import pytest
import zarr

from k3train import load_config
from k3train.config.phases import phase_at
from k3train.data import zarr_io
from k3train.data.batch import NO_TARGET, Batch
from k3train.data.dataset import Dataset
from k3train.data.loader import Loader
from k3train.data.prepare import prepare as prepare_module
from k3train.data.sources import check_sources
from k3train.data.state import DataState
from k3train.storage import locate
from tests.support.corpora import all_tokens, prepare, sentences, write_jsonl

EOS = 253
MEDIA = 254


def loader(data, *overrides, rank=0, ranks=1):
    return Loader(load_config("tiny", [f"data.sources=[{data}]", *overrides]), DataState(), 0, rank, ranks)


def test_targets_stay_inside_documents(tmp_path):
    dataset = prepare(write_jsonl(tmp_path / "a.jsonl", ["abc", "d", "efgh"]), tmp_path / "out")
    batch = Batch.empty(1, 10)
    batch.fill(0, dataset, [(1, 8), (0, 2)], 11)
    n = NO_TARGET
    a, b, c, d, e, f, g = b"abcdefg"
    assert batch.ids.tolist() == [[b, c, EOS, d, EOS, e, f, a, b, 0]]
    assert batch.targets.tolist() == [[c, EOS, n, EOS, n, f, g, b, c, n]]
    assert batch.second_targets().tolist() == [[EOS, n, n, n, n, g, n, c, n, n]]
    assert np.flatnonzero(batch.starts).tolist() == [0, 3, 5, 7, 9]


def test_ranks_share_one_global_batch(mixed_data):
    whole = loader(mixed_data).batch(3)
    parts = [loader(mixed_data, rank=r, ranks=4).batch(3) for r in range(4)]
    assert (np.concatenate([part.ids for part in parts]) == whole.ids).all()
    assert np.sum([part.hash_terms(2 * r) for r, part in enumerate(parts)], 0).tolist() == whole.hash_terms(0)
    assert loader(mixed_data, "run.seed=1").batch(3).hash_terms(0) != whole.hash_terms(0)


def test_every_media_token_has_its_image_and_is_no_target(mixed_data):
    source = loader(mixed_data, "data.seq_len=16")
    cut = 0
    for batch in map(source.batch, range(1, 20)):
        covered = np.zeros_like(batch.starts)
        for span in batch.media:
            covered[span.row, span.column : span.column + span.count] = True
            assert span.skip + span.count <= span.item.tokens
            cut += span.count < span.item.tokens
        assert (covered == (batch.ids == MEDIA)).all() and MEDIA not in batch.targets
    assert cut


def test_held_out_tokens_are_validated_on_and_never_trained_on(tmp_path):
    dataset = prepare(write_jsonl(tmp_path / "a.jsonl", ["t" * 29] * 30 + ["v" * 29] * 10), tmp_path / "out")
    source = loader(dataset.folder, "data.holdout=0.25")
    assert not any(ord("v") in source.batch(step).ids or ord("v") in source.batch(step).targets for step in range(1, 9))
    stage = phase_at(load_config("tiny", [f"data.sources=[{dataset.folder}]"]), 1)
    shares = [
        list(loader(dataset.folder, "data.holdout=0.25", rank=r, ranks=2).validation(stage, None, 2)) for r in range(2)
    ]
    assert len(shares[0]) == len(shares[1])
    targets = np.concatenate([batch.targets.flatten() for batches in shares for batch in batches])
    assert sorted(targets[targets >= 0]) == [ord("v")] * 280 + [EOS] * 10


def test_zarr_reads_what_we_read_across_shards_and_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(zarr_io, "SHARD_CHUNKS", 2)
    monkeypatch.setattr(prepare_module, "SMALLEST_PART", 10000)
    monkeypatch.setattr(prepare_module, "BATCH_BYTES", 3000)
    texts = sentences(1200)
    dataset = prepare(write_jsonl(tmp_path / "a.jsonl", texts), tmp_path / "out")
    expected = b"\xfd".join(t.encode() for t in [*texts, ""])
    group = zarr.open_group(tmp_path / "out", mode="r")
    parts = [group[part.name] for part in dataset.manifest.parts]
    assert len(parts) > 2 and len(dataset.manifest.parts[0].shards()) > 3
    assert b"".join(bytes(part["tokens"][:]) for part in parts) == bytes(all_tokens(dataset)) == expected
    assert np.concatenate([np.diff(part["offsets"][:]) for part in parts]).tolist() == [len(text) + 1 for text in texts]
    for start in range(0, len(expected) - 5000, 1777):
        assert bytes(dataset.tokens(start, start + 5000)) == expected[start : start + 5000]
    dataset.verify()


def test_a_damaged_or_missing_shard_is_named_and_real_zeros_are_read(tmp_path):
    dataset = prepare(write_jsonl(tmp_path / "a.jsonl", ["a" + "\0" * 9000]), tmp_path / "out")
    config = load_config("tiny", [f"data.sources=[{dataset.folder}]"])
    shard = tmp_path / "out/part-00000-00000/tokens/c/0"
    assert not dataset.tokens(2048, 6000).any()
    data = shard.read_bytes()
    for damaged in (data[:3000] + b"\1" + data[3001:], bytes(len(data)), data[:3000]):
        shard.write_bytes(damaged)
        with pytest.raises(ValueError, match="tokens/c/0 is damaged in chunk 1"):
            dataset.tokens(2048, 6000)
        with pytest.raises(ValueError, match="tokens/c/0"):
            dataset.verify()
    shard.unlink()
    for read in (lambda: dataset.tokens(0, 1), lambda: check_sources(config)):
        with pytest.raises(ValueError, match="tokens/c/0 is missing"):
            read()


def test_a_moved_dataset_goes_on_from_where_it_stood(text_data, tmp_path):
    before = loader(text_data)
    moved = shutil.copytree(text_data, tmp_path / "moved")
    after = Loader(load_config("tiny", [f"data.sources=[{moved}]"]), DataState.from_json(before.history.to_json(4)), 4)
    assert (after.batch(5).ids == before.batch(5).ids).all()


def test_images_need_a_tower(mixed_data):
    with pytest.raises(ValueError, match="no vision tower"):
        check_sources(load_config("tiny", [f"data.sources=[{mixed_data}]"]))


@pytest.mark.xdist_group("s3")
def test_from_s3_to_s3_and_read_through_a_bounded_cache(s3, tmp_path):
    corpus = write_jsonl(tmp_path / "a.jsonl", sentences(60000))
    (locate(s3) / "raw/a.jsonl").write_bytes(corpus.read_bytes())
    remote = prepare(f"{s3}/raw/*.jsonl", f"{s3}/out")
    local = prepare(corpus, tmp_path / "out")
    assert remote.manifest.fingerprint == local.manifest.fingerprint and remote.manifest.tokens > 1.5 * 2**20
    near = loader(local.folder)
    far = loader(remote.folder, "data.cache_mb=1")
    assert all((near.batch(step).ids == far.batch(step).ids).all() for step in range(1, 9))
    assert 0 < far._cache.size <= 2**20
    (remote.folder / "part-00000-00000/tokens/c/0").remove()
    with pytest.raises(ValueError, match="tokens/c/0 is missing"):
        Dataset(remote.folder).tokens(0, 5)
