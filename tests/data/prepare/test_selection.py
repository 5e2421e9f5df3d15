"""Selecting documents by their length."""

from pathlib import Path

import pytest

from k3train.data.prepare import prepare as prepare_module
from k3train.data.selection import LengthLimits, Selection
from k3train.storage import locate
from tests.support.commands import k3, k3_json, refusal
from tests.support.corpora import documents, interrupt_encoding, noise, prepare, sentences, write_jsonl


def chat(reply, **more):
    return {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": reply, **more}]}


def test_the_command_keeps_both_limits_and_reports_the_rest(tmp_path):
    corpus = write_jsonl(tmp_path / "a.jsonl", ["x" * size for size in (3, 8, 9, 999, 1000)])
    command = ["data", "prepare", corpus, "--out", tmp_path / "out", "--tokenizer", "bytes", "--min-tokens", "10"]
    done = k3(*command, "--max-tokens", "1k")
    assert "left out 2 of the records, which have fewer than 10 tokens (13 tokens in all)" in done.stderr
    assert "left out 1 of the records, which have more than 1,000 tokens (1,001 tokens in all)" in done.stderr
    expected = {"documents": 2, "tokens": 1010, "min_tokens": 10, "max_tokens": 1000, "unselected_tokens": 1014}
    assert expected.items() <= k3_json("data", "inspect", tmp_path / "out").items()
    assert "other inputs or options" in refusal(*command)
    assert "is above --max-tokens 5" in refusal(*command, "--max-tokens", "5")


@pytest.mark.parametrize(
    ("short", "long"),
    [
        (chat("a", reasoning_content="hm"), chat("b" * 600)),
        ({"text": [1, 2, 3], "labels": [-100, 2, 3]}, {"text": [7] * 600, "labels": [-100] + [7] * 599}),
        ({"text": "a", "image": "small.png"}, {"text": "b", "image": "large.png"}),
    ],
    ids=["conversations", "masks", "images"],
)
def test_a_left_out_document_leaves_no_trace(short, long, tmp_path):
    noise(28, 28).save(tmp_path / "small.png")
    noise(700, 700).save(tmp_path / "large.png")
    corpus = write_jsonl(tmp_path / "all.jsonl", [short, long, short, short, long])
    selected = prepare(corpus, tmp_path / "selected", limits=LengthLimits(600)).manifest
    expected = prepare(write_jsonl(tmp_path / "long.jsonl", [long, long]), tmp_path / "long").manifest
    for name in ("fingerprint", "documents", "media", "chat", "tokenizer"):
        assert getattr(selected, name) == getattr(expected, name)


def test_a_job_that_has_kept_nothing_yet_resumes_and_counts_all(tmp_path, monkeypatch):
    monkeypatch.setattr(prepare_module, "BATCH_BYTES", 1000)
    monkeypatch.setattr(prepare_module, "SMALLEST_PART", 1000)
    texts = sentences(600)
    corpus = write_jsonl(tmp_path / "a.jsonl", [*texts, "x" * 200])
    seen = interrupt_encoding(monkeypatch, after=500)
    with pytest.raises(KeyboardInterrupt):
        prepare(corpus, tmp_path / "out", workers=1, limits=LengthLimits(200))
    seen.clear()
    assert documents(prepare(corpus, tmp_path / "out", limits=LengthLimits(200))) == ["x" * 200]
    assert len(seen) < 300
    reason = "have fewer than 200 tokens"
    tokens = sum(len(text) + 1 for text in texts)
    assert Selection.read(locate(tmp_path / "out")) == Selection(200, None, {reason: 600}, {reason: tokens})


def test_shares_with_other_limits_make_no_dataset(tmp_path):
    files = [write_jsonl(tmp_path / f"{name}.jsonl", [name, name * 20]) for name in "ab"]
    assert prepare(files, tmp_path / "out", share=(0, 2)) is None
    assert prepare(files, tmp_path / "out", share=(1, 2), limits=LengthLimits(10)) is None
    assert documents(prepare(files, tmp_path / "out", share=(0, 2), limits=LengthLimits(10))) == ["a" * 20, "b" * 20]


def test_limits_that_nothing_meets_are_an_error(tmp_path):
    with pytest.raises(ValueError, match=r"no documents .* 2 have fewer than 50 tokens"):
        prepare(write_jsonl(tmp_path / "a.jsonl", ["a", "b"]), tmp_path / "out", limits=LengthLimits(50))


def test_a_version_1_selection():
    selection = Selection.read(locate(Path(__file__).parents[2] / "frozen/v1/selection"))
    assert (selection.min_tokens, selection.max_tokens, sum(selection.left_out.values())) == (10, 1000, 3)
