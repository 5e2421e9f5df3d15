"""Whole conversations in rows: each once an epoch, in any layout, through changes of length and mixture."""

import json
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from k3train import load_config
from k3train.config.phases import phase_at
from k3train.data.batch import NO_TARGET, batch_hash
from k3train.data.chat.packing import Packing
from k3train.data.chat.system_prompts import style_in_folder
from k3train.data.dataset import Dataset
from k3train.data.loader import Loader
from k3train.data.prepare import prepare as prepare_module
from k3train.data.sampler import SamplerPhase
from k3train.data.sources import check_sources, data_warnings
from k3train.data.state import DataState
from k3train.storage import locate
from tests.support.chats import assistant, conversations, numbered_chats, spelled, user
from tests.support.corpora import noise, prepare, write_jsonl

COUNT = 400


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    """A dataset of conversations in several parts."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prepare_module, "SMALLEST_PART", 9000)
        patch.setattr(prepare_module, "BATCH_BYTES", 9000)
        return numbered_chats(tmp_path_factory.mktemp("chats"), COUNT)


def configured(data, *overrides):
    return load_config("tiny", [f"data.sources=[{data}]", "data.seq_len=512", "data.holdout=0.1", *overrides])


def conversations_in(batch):
    """Returns the conversations in a batch as `spelled` writes them, with its targets as the mask. Padding has none."""
    found = []
    for ids, targets, starts in zip(batch.ids, batch.targets, batch.starts, strict=True):
        edges = np.flatnonzero(starts)[1:]
        for tokens, wanted in zip(np.split(ids, edges), np.split(targets, edges), strict=True):
            trained = wanted != NO_TARGET
            assert not trained[-1] and (wanted[:-1] == tokens[1:])[trained[:-1]].all()
            if trained.any():
                found.append(spelled(tokens, [False, *trained[:-1]]))
    return found


def test_each_is_whole_and_comes_once_an_epoch_and_the_held_out_are_validated_on(chats):
    config = configured(chats.folder, "train.global_batch=1", "train.steps=999")
    loader = Loader(config, DataState(), 0)
    everything = conversations(chats)
    trained = everything[: np.searchsorted(chats.edges_from(0), loader.history.phase(1).shares[0].tokens)]
    rows = (conversations_in(loader.batch(step)) for step in range(1, 999))
    epochs = [[], []]
    for epoch in epochs:
        while sum(map(len, epoch)) < len(trained):
            epoch.append(next(rows))
        assert Counter(text for row in epoch for text in row) == Counter(trained)
    assert len(chats.manifest.parts) > 3 and len(set(map(tuple, epochs[0])) & set(map(tuple, epochs[1]))) < 40
    assert chats.edges_from(0)[len(trained)] / (len(epochs[0]) * 512) > 0.96

    shares = [list(Loader(config, DataState(), 0, r, 2).validation(phase_at(config, 1), None, 3)) for r in range(2)]
    validated = [text for batches in shares for batch in batches for text in conversations_in(batch)]
    assert len(shares[0]) == len(shares[1]) and sorted(validated) == sorted(everything[len(trained) :]) != []
    chats.verify()


def test_the_order_follows_the_seed_and_not_the_layout_or_a_resume(chats, text_data):
    mixture = f"{{path: {chats.folder}, weight: 3}}, {{path: {text_data}, weight: 1}}"
    config = configured(mixture, "stages=[{steps: 3}, {steps: 17, seq_len: 256}]")
    whole = Loader(config, DataState(), 0)
    saved = json.loads(json.dumps(whole.history.to_json(2)))
    parts = [Loader(config, DataState.from_json(saved), 2, rank, 4) for rank in range(4)]
    for step in (3, 4, 20):
        batch = whole.batch(step)
        rank_batches = [part.batch(step) for part in parts]
        assert (np.concatenate([rank_batch.targets for rank_batch in rank_batches]) == batch.targets).all()
        assert (np.concatenate([rank_batch.ids for rank_batch in rank_batches]) == batch.ids).all()
        assert (batch.ids[:, 0] == 246).sum() == 6
    assert (Loader(config.replace(run={"seed": 1}), DataState(), 0).batch(20).ids != batch.ids).any()


def test_a_new_length_or_seed_neither_repeats_nor_skips_and_takes_up_what_was_too_long():
    counts = {length: 1 + length % 7 for length in range(10, 300, 3)}
    phases = [SamplerPhase(0, 200, 0), SamplerPhase(40 * 200, 128, 0), SamplerPhase(40 * 200 + 9 * 128, 700, 5)]
    seen = []
    for last, rows in enumerate((40, 9, 999)):
        packing = Packing(counts, phases[: last + 1])
        phase = phases[last]
        for row in range(rows):
            if len(seen) < sum(counts.values()):
                found = packing.row(phase.offset + row * phase.seq_len)
                seen += found
                assert 0 < sum(length for length, _ in found) <= phase.seq_len
    assert sorted(seen) == [(length, number) for length, count in counts.items() for number in range(count)]


def test_a_hundred_million_need_no_table_and_leave_little_padding():
    lengths = np.arange(40, 8193)
    density = np.exp(-((np.log(lengths) - 6.8) ** 2) / 2) / lengths
    counts = dict(zip(lengths.tolist(), (density / density.sum() * 1e8).round().astype(int).tolist(), strict=True))
    packing = Packing(counts, [SamplerPhase(0, 8192, 0)])
    tokens = sum(length * n for length, n in counts.items())
    assert 1 >= tokens / (packing.rows * 8192) > 0.995
    late = [length for row in range(512) for length, _ in packing.row((10**9 + row) * 8192)]
    assert np.mean(late) == pytest.approx(tokens / 1e8, rel=0.15), "a batch is like the whole"


def test_too_long_is_counted_and_reported_and_none_that_fits_is_refused(chats):
    lengths = np.diff(chats.edges_from(0))
    config = configured(chats.folder, "data.seq_len=250")
    training, validation = data_warnings(config)
    assert training["too_long"] + validation["too_long"] == (lengths > 250).sum()
    assert training["conversations"] + validation["conversations"] == COUNT
    assert re.match(rf"{training['too_long']} of the .* longer than data.seq_len=250", training["reason"])
    assert data_warnings(configured(chats.folder, f"data.seq_len={lengths.max()}")) == []
    assert data_warnings(configured(chats.folder, f"data.seq_len={lengths.max() - 1}")) != []
    with pytest.raises(ValueError, match=r"longer than stages.1.seq_len=64.*leaves none"):
        check_sources(configured(chats.folder, "stages=[{steps: 10}, {steps: 10, seq_len: 64}]"))


def test_images_lie_on_their_tokens_and_padding_has_none(tmp_path):
    for n in range(9):
        noise(28 * (1 + n % 3), 28, seed=n).save(tmp_path / f"{n}.png")
    records = [{"messages": [user("<image>"), assistant("a")], "image": f"{n}.png"} for n in range(9)]
    dataset = prepare(write_jsonl(tmp_path / "a.jsonl", records), tmp_path / "out")
    batch = Loader(configured(dataset.folder, "data.seq_len=300", "data.holdout=0"), DataState(), 0).batch(1)
    covered = np.zeros_like(batch.starts)
    for span in batch.media:
        covered[span.row, span.column : span.column + span.count] = True
        assert (span.skip, span.count) == (0, span.item.tokens)
    assert (covered == (batch.ids == 254)).all() and len({span.item.patches.tobytes() for span in batch.media}) == 9


def test_shares_make_one_index(tmp_path):
    records = [{"messages": [user("?" * n), assistant("!")]} for n in (5, 1, 5, 3)]
    files = [write_jsonl(tmp_path / f"{n}.jsonl", records[n : n + 2]) for n in (0, 2)]
    dataset = [prepare(files, tmp_path / "out", share=(index, 2)) for index in (1, 0)][-1]
    assert dataset.index("by_length").read(0, 4).tolist() == dataset.edges_from(0)[[1, 3, 0, 2]].tolist()
    (tmp_path / "out/index/by_length/c/0").unlink()
    with pytest.raises(ValueError, match="index/by_length/c/0 is missing"):
        check_sources(configured(dataset.folder))


def test_a_version_2_dataset_gives_the_batches_that_it_gave_then():
    """Through two changes of length and the end of an epoch."""
    sample = Path(__file__).parents[2] / "frozen" / "v2"
    dataset = Dataset(locate(sample / "dataset"))
    dataset.verify()
    assert conversations(dataset)[0].endswith("‹think›«hm‹/think›‹response›#0‹/response›‹/message›¶»")
    stages = "stages=[{steps: 3, seq_len: 220}, {steps: 2, seq_len: 512}, {steps: 3, seq_len: 4096}]"
    loader = Loader(configured(dataset.folder, "train.global_batch=2", stages, "train.steps=8"), DataState(), 0)
    hashes = [batch_hash(*loader.batch(step).hash_terms(0)) for step in range(1, 9)]
    assert hashes == json.loads((sample / "batches.json").read_text())
    assert style_in_folder(locate(sample)) == dataset.manifest.tokenizer.chat
