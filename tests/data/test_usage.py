"""Tokens and epochs by source, against a count of the rows that the loader deals."""

import shutil
from collections import Counter

import pytest

from k3train import load_config
from k3train.config.serialize import as_dict
from k3train.data.mixture import plan_phases
from k3train.data.sources import find_dataset
from k3train.data.state import DataState
from k3train.data.usage import DataUsage
from tests.support.chats import numbered_chats
from tests.support.corpora import prepare, sentences, write_jsonl


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("usage")
    for seed, name in enumerate(("web", "code", "books")):
        prepare(write_jsonl(folder / f"{name}.jsonl", sentences(100 * (seed + 1), seed)), folder / name)
    return folder


def mixture(folder, **weights):
    return "[" + ",".join(f"{{path: {folder / name}, weight: {weight}}}" for name, weight in weights.items()) + "]"


def dealt(state, last_step):
    tokens = Counter()
    for step in range(1, last_step + 1):
        phase = state.phase(step)
        for row in range(phase.global_batch):
            tokens[state.sequence(step, row)[0].path.rpartition("/")[2]] += phase.seq_len
    return tokens


def column(sources, key):
    return {source["name"]: source[key] for source in sources if source[key] != 0}


def checkpoint(config, state, step):
    gaps = [gap for gap in state.gaps if gap[0] <= step]
    return {"step": step, "data": state.to_json(step), "gaps": gaps, "config": as_dict(config)}


def test_phases_a_ramp_a_new_mixture_and_skipped_batches_are_counted_exactly(data):
    ramp = ["train.global_batch=6", "train.batch_ramp_start=2", "train.batch_ramp_steps=5"]
    first = load_config("tiny", [f"data.sources={mixture(data, web=7, code=3)}", *ramp])
    skips = [(4, 3), (8, 1), (14, 5)]
    before = plan_phases(first, DataState(gaps=skips), 0, find_dataset)
    stages = f"stages=[{{steps: 15}}, {{steps: 6, seq_len: 48, sources: {mixture(data, books=1, web=2.3)}}}]"
    second = load_config("tiny", [f"data.sources={mixture(data, code=1, books=0.37)}", stages, *ramp])
    after = plan_phases(second, DataState.from_json(before.to_json(9), skips), 9, find_dataset)

    usage = DataUsage(second, checkpoint(first, before, 9), skips)
    for step in (3, 9, 14, 17):
        assert column(usage.sources(step), "tokens") == dealt(after, step)
    sources = usage.sources(21)
    assert column(sources, "tokens_at_end") == dealt(after, 21)
    assert sum(column(sources, "skipped_tokens").values()) == 64 * sum(
        count * after.phase(step).global_batch for step, count in skips
    )
    for source in sources:
        size = find_dataset(source["path"])[1].tokens
        assert source["epochs"] == pytest.approx(source["tokens"] / (size - int(size * 0.01)))
    # Steps that ran under the earlier config are counted by that.
    assert column(usage.sources(12, usage.continued_under(first)), "tokens") == dealt(before, 12)


def test_what_the_pretrained_run_read_is_left_out(data):
    config = load_config("tiny", [f"data.sources={mixture(data, web=1, code=1)}"])
    inherited = plan_phases(config, DataState(), 0, find_dataset).inherited_at(20)
    tuned = load_config("tiny", [f"data.sources=[{data / 'web'}]"])
    usage = DataUsage(tuned, checkpoint(tuned, plan_phases(tuned, inherited, 0, find_dataset), 5))
    assert column(usage.sources(5), "tokens") == {"web": 5 * 8 * 64}


def test_a_checkpoint_answers_for_data_that_is_gone(data, tmp_path):
    for name in ("web", "code"):
        shutil.copytree(data / name, tmp_path / "copy" / name)
    config = load_config("tiny", [f"data.sources=[{tmp_path}/copy/web, {tmp_path}/copy/code]"])
    saved = checkpoint(config, plan_phases(config, DataState(), 0, find_dataset), 5)
    expected = DataUsage(config, None).sources(7)
    shutil.rmtree(tmp_path / "copy")
    assert DataUsage(config, saved).sources(7) == expected and all(source["epochs"] > 0 for source in expected)


def test_without_the_data_only_what_follows_from_the_config_is_given(data, tmp_path):
    weighted = DataUsage(load_config("tiny", [f"data.sources={mixture(tmp_path, a=3, b=1)}"]), None).sources(20)
    assert column(weighted, "tokens") == {"a": 7680, "b": 2560} and column(weighted, "epochs") == {"a": None, "b": None}
    by_size = DataUsage(load_config("tiny", [f"data.sources=[{data}/web, {tmp_path}/b]"]), None)
    assert column(by_size.sources(20), "tokens") == by_size.phases()[0]["mixture"] == {"web": None, "b": None}


def test_an_epoch_of_conversations_has_their_padding(tmp_path):
    dataset = numbered_chats(tmp_path, 60)
    (source,) = DataUsage(load_config("tiny", [f"data.sources=[{dataset.folder}]", "data.seq_len=320"]), None).sources(
        9
    )
    rows = source["tokens"] / source["epochs"] / 320
    assert rows == pytest.approx(round(rows)) and source["dataset_tokens"] / 320 < rows < 60
