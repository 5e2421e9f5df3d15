"""``val_loss/NAME`` and the bits per byte, against one document at a time through the plain model."""

import functools
import itertools
import math
import shutil

import pytest
import torch
import torch.nn.functional as F

from k3train import Run
from k3train.config.parallel_checks import world_size
from k3train.data.dataset import Dataset
from k3train.launch.validation_cost import validation_cost_warnings
from k3train.orchestrator import validation_progress
from k3train.storage import locate
from tests.support.chats import numbered_chats
from tests.support.commands import events, k3, k3_json, words_of
from tests.support.corpora import prepare, sentences, write_jsonl
from tests.support.layouts import configured
from tests.support.ranks import new_module, on_ranks
from tests.support.training import quick, resume, start

FIRST_SPECIAL_ID = 245
END = 253


def dataset(folder, seed, count=60):
    folder.parent.mkdir(parents=True, exist_ok=True)
    texts = [f"{text} é中" for text in sentences(count, seed)]
    return prepare(write_jsonl(folder.with_suffix(".jsonl"), texts), folder).folder


def scored_pieces(path, start, seq_len):
    """Yields the ids and the targets of each stretch that the model sees at once, from token `start` on."""
    data = Dataset(locate(path))
    tokens = data.tokens(0, data.manifest.tokens).tolist()
    if data.manifest.chat:
        edges = data.edges_from(start).tolist()
        for first, stop in itertools.pairwise(edges):
            trained = data.trained(first + 1, stop)
            yield (
                tokens[first : stop - 1],
                [t if on else -100 for t, on in zip(tokens[first + 1 : stop], trained, strict=True)],
            )
        return
    first = start
    for position in range(start, len(tokens)):
        if tokens[position] == END or (position + 1 - start) % seq_len == 0:
            stop = position + (tokens[position] != END)
            if stop > first:
                yield tokens[first:stop], tokens[first + 1 : stop + 1]
            first = position + 1


def measured_and_expected(config, starts):
    module = new_module(config)
    module.start()
    measured = module.validation(lambda: None)
    sums = {}
    with module.model.inferring() as call:
        for name, (path, first) in starts.items():
            sums[name] = torch.zeros(4, dtype=torch.float64)
            for ids, targets in scored_pieces(path, first, config.data.seq_len):
                (logits,) = call(lambda model, ids=ids: (model(torch.tensor([ids])),))
                targets = torch.tensor(targets)
                losses = F.cross_entropy(logits[0].double(), targets, reduction="none")
                is_text = (targets >= 0) & (targets < FIRST_SPECIAL_ID)
                sums[name] += torch.stack([losses.sum(), (targets >= 0).sum(), losses[is_text].sum(), is_text.sum()])
    sums[""] = sums["/web"] + sums["/rare"]
    expected = {}
    for name, (nats, targets, text_nats, size) in sums.items():
        expected[f"val_loss{name}"] = float(nats / targets)
        expected[f"val_bits_per_byte{name}"] = float(text_nats / size) / math.log(2)
    return measured, expected


def test_each_dataset_has_the_loss_and_the_bits_per_byte_of_its_own_documents(tmp_path):
    web = dataset(tmp_path / "web", 1)
    rare = dataset(tmp_path / "a", 2, count=10)  # Its held-out end is shorter than a sequence.
    idle = dataset(tmp_path / "idle", 3, count=20)
    later = dataset(tmp_path / "later", 4, count=20)
    chats = numbered_chats(tmp_path, 3, longest=20).folder
    config = quick(
        tmp_path / "run",
        f"{web}, {{path: {rare}, weight: 1e-6, name: rare}}, {{path: {idle}, weight: 0}}",
        f"stages=[{{steps: 1}}, {{steps: 1, sources: [{later}]}}]",
        f"data.validation=[{{path: {chats}, weight: 0}}]",
        *("data.seq_len=128", "data.holdout=0.1", "train.eval_sequences=100", "train.micro_batch=2"),
        "model.initializer_range=0.3",
    )
    sizes = {path: Dataset(path).manifest.tokens for path in (web, rare, idle, later)}
    paths = {"/web": web, "/rare": rare, "/idle": idle, "/later": later}
    starts = {name: (str(path), sizes[path] - sizes[path] // 10) for name, path in paths.items()}
    ((measured, expected),) = on_ranks(1, measured_and_expected, config, starts | {"/chats0": (str(chats), 0)})
    assert measured == pytest.approx(expected, rel=1e-5)
    assert len({round(value, 3) for value in expected.values()}) == 12


def validation(*configs):
    found = []
    for config in configs:
        module = new_module(config)
        module.start()
        found.append(module.validation(lambda: None))
    return found


def test_weights_change_no_datasets_loss_and_other_sets_do_not_change_val_loss(tmp_path):
    a, b, extra = (dataset(tmp_path / name, seed) for seed, name in enumerate(("a", "b", "extra")))
    config = functools.partial(quick, tmp_path / "run")
    common = "data.holdout=0.2", "train.eval_sequences=3", "train.micro_batch=2"
    even, uneven, alone = on_ranks(
        1,
        validation,
        config(f"{a}, {b}", f"data.validation=[{{path: {extra}, weight: 0}}]", *common),
        config(f"{{path: {a}, weight: 99}}, {b}", *common),
        config(f"{a}, {b}", "train.eval_source_sequences=0", *common),
    )[0]
    for name in ("val_loss/a", "val_loss/b"):
        assert even[name] == pytest.approx(uneven[name], rel=1e-6)
    assert even["val_loss"] != uneven["val_loss"] and "val_loss/extra" in even
    assert alone == {name: even[name] for name in ("val_loss", "val_bits_per_byte")}


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["dp=2 cp=2 ep=2 sharding=zero3", "tp=2 pp=2 virtual_stages=2 schedule=overlapped"])
def test_every_layout_gives_the_same_values(mixed_data, text_data, layout):
    settings = f"{mixed_data}, {text_data}", "data.holdout=0.2", "train.eval_sequences=5"
    ((expected,),) = on_ranks(1, validation, configured(settings[0], "", *settings[1:]))
    config = configured(settings[0], layout, *settings[1:], "train.micro_batch=2", "train.global_batch=8")
    assert len(expected) == 6
    for (found,) in on_ranks(world_size(config), validation, config):
        assert found == pytest.approx(expected, rel=1e-5)


def losses(run):
    return [{key: value for key, value in line.items() if key.startswith("val_loss")} for line in Run(run).metrics()]


STILL = "optim.lr=0", "train.balancing=off", "train.eval_every_steps=1", "data.holdout=0.2"


@pytest.mark.slow
def test_a_curve_keeps_its_name_and_its_data_until_an_event_says_otherwise(tmp_path):
    old, new, code = (dataset(tmp_path / name, seed) for seed, name in enumerate(("old/v1", "new/web", "code")))
    run = tmp_path / "run"
    start(quick(run, f"{{path: {old}, name: web}}", "train.steps=1", *STILL))
    resume(run, f"data.sources=[{code}]", "train.steps=2")
    resume(run, f"data.validation=[{{path: {new}, weight: 0, name: news}}]", "train.steps=3")
    assert not events(run, "validation_changed")
    result = k3_json("eval", run, "--sequences", 2, "parallel.dp=2")
    by_name = {f"val_loss/{name}": score["loss"] for name, score in result["datasets"].items()}
    assert {"val_loss": result["loss"], **by_name} == pytest.approx(losses(run)[2], rel=1e-5)
    assert result["bits_per_byte"] == pytest.approx(Run(run).metrics()[2]["val_bits_per_byte"], rel=1e-5)
    resume(run, f"data.sources=[{new}]", "data.validation=[]", "train.steps=4")
    first, second, third, fourth = losses(run)
    assert first.items() < second.items() and second == pytest.approx({key: third[key] for key in second}, rel=1e-6)
    assert fourth["val_loss"] == fourth["val_loss/v1"] == first["val_loss/web"] != fourth["val_loss/web"]
    (event,) = events(run, "validation_changed")
    assert (event["step"], event["metric"]) == (4, "val_loss/web") and str(old) in words_of(event)
    table = k3("eval", run, new, code, "--sequences", 2).stdout.splitlines()[-3:]
    assert [line.split()[0] for line in table] == ["dataset", "web", "code"]


def remove_in_the_step(folder, module):
    forward_backward = module.forward_backward

    def and_remove():
        metrics = forward_backward()
        shutil.rmtree(folder, ignore_errors=True)
        return metrics

    module.forward_backward = and_remove


@pytest.mark.slow
def test_a_dataset_that_is_gone_costs_only_its_own_metrics(tmp_path):
    web, extra = dataset(tmp_path / "web", 1), dataset(tmp_path / "extra", 2)
    run = tmp_path / "run"
    settings = f"data.validation=[{{path: {extra}, weight: 0}}]", "train.steps=1", "parallel.dp=2", *STILL
    # One sequence: only the first rank meets the fault.
    config = quick(run, web, *settings, "train.eval_source_sequences=1")
    assert start(config, prepare=functools.partial(remove_in_the_step, str(extra))) == 0
    assert list(losses(run)[0]) == ["val_loss", "val_loss/web"]
    (event,) = events(run, "validation_skipped")
    assert "step 1 has no val_loss/extra" in words_of(event)


def report_every_batch(_module):
    validation_progress._FIRST_WAIT_SECONDS = 0.0


def test_a_long_validation_records_its_progress_and_a_short_one_does_not(tmp_path, text_data):
    run = tmp_path / "run"
    start(quick(run, text_data, "train.steps=1", "train.micro_batch=1"), prepare=report_every_batch)
    assert [words_of(event) for event in events(run, "evaluating")] == [
        f"validating step 1: {done} of 2 sequences" for done in range(3)
    ]
    recorded = []
    validation_progress.ValidationProgress(1, recorded.append)(1, 2, "sequences")
    assert not recorded


def test_a_validation_that_many_datasets_make_costly_is_warned_of(tmp_path):
    sources = ", ".join(str(dataset(tmp_path / f"d{seed}", seed)) for seed in range(5))
    settings = "data.holdout=0.5", "train.eval_sequences=12", "train.eval_every_steps=100"
    (warning,) = validation_cost_warnings(quick(tmp_path / "run", sources, *settings))
    assert "5 datasets" in warning and "60 sequences" in warning and "10%" in warning
    for cheaper in ("train.eval_source_sequences=12", "train.eval_every_steps=1000", "data.holdout=0.005"):
        assert not validation_cost_warnings(quick(tmp_path / "run", sources, *settings, cheaper))
