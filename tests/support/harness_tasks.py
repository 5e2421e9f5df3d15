"""Small tasks for lm-evaluation-harness, of each kind of request, whose data lies beside them."""

import json

import pytest
import yaml

from tests.support.corpora import sentences, write_jsonl

COLOURS = {"sky": "blue", "grass": "green", "snow": "white", "coal": "black", "rosé": "pink", "sun": "yellow"}
MEAN = {"aggregation": "mean", "higher_is_better": True}
QUESTION = {"doc_to_text": "{{thing}} is", "doc_to_target": "{{colour}}"}
DEFINITIONS = {
    "pick": {
        "output_type": "multiple_choice",
        "doc_to_text": "{{thing}} is",
        "doc_to_choice": list(COLOURS.values()),
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc", **MEAN}, {"metric": "acc_norm", **MEAN}],
    },
    # Its choices are single tokens, and its contexts are long.
    "letters": {
        "output_type": "multiple_choice",
        "doc_to_text": "{{text}}\n{{thing}} is",
        "doc_to_choice": [colour[0] for colour in COLOURS.values()],
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc", **MEAN}],
    },
    "bare": {
        "output_type": "loglikelihood",
        "doc_to_text": "",
        "doc_to_target": "{{colour}}",
        "metric_list": [{"metric": "acc", **MEAN}],
    },
    "prose": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{text}}",
        "num_fewshot": 0,
        "metric_list": [{"metric": "bits_per_byte"}, {"metric": "word_perplexity"}],
    },
    "write": {
        "output_type": "generate_until",
        **QUESTION,
        "generation_kwargs": {"until": [".", "<|close|>"], "max_gen_toks": 12, "do_sample": False},
        "filter_list": [{"name": "trimmed", "filter": [{"function": "remove_whitespace"}, {"function": "take_first"}]}],
        "metric_list": [{"metric": "exact_match", **MEAN}],
    },
    "ramble": {
        "output_type": "generate_until",
        **QUESTION,
        "doc_to_text": "{{text}}\n{{thing}} is",
        "generation_kwargs": {"until": ["ee", "<|close|>"], "max_gen_toks": 12},
        "metric_list": [{"metric": "exact_match", **MEAN}],
    },
    "hack": {"output_type": "generate_until", **QUESTION, "unsafe_code": True},
}


def write_tasks(folder):
    """Writes the tasks and their data. The group ``colours`` has two of them, and ``hacks`` an unsafe one."""
    texts = [" ".join(sentences(2 + 2 * seed, seed)) for seed in range(len(COLOURS))]
    documents = [
        {"thing": thing, "colour": colour, "label": label, "text": text}
        for label, ((thing, colour), text) in enumerate(zip(COLOURS.items(), texts, strict=True))
    ]
    data = {"data_files": {"test": str(write_jsonl(folder / "documents.jsonl", documents))}}
    common = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "fewshot_split": "test"}
    (folder / "_common_yaml").write_text(yaml.safe_dump(common))
    files = {name: {"include": "_common_yaml", "task": name, **own} for name, own in DEFINITIONS.items()}
    files["colours"] = {"group": "colours", "task": ["pick", "letters"], "aggregate_metric_list": [{"metric": "acc"}]}
    files["hacks"] = {"group": "hacks", "task": ["hack"]}
    for name, definition in files.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(definition))
    return folder


@pytest.fixture(scope="session")
def task_folder(tmp_path_factory):
    return write_tasks(tmp_path_factory.mktemp("tasks"))


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """Keeps the harness's libraries from any server, in each module that imports this."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")


def answers_in(samples):
    """Returns each document's raw answers in a file of ``--samples``, by task."""
    found = {}
    for sample in map(json.loads, samples.read_text().splitlines()):
        found.setdefault(sample["task"], []).append(sample["resps"])
    return found
