import bz2
import gzip
import json
import lzma
import tarfile
import warnings

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from k3train.data.prepare import prepare as prepare_module
from k3train.data.prepare.files import json_stream
from tests.support.commands import k3, k3_json, refusal
from tests.support.corpora import all_tokens, documents, interrupt_encoding, prepare, sentences, write_jsonl

TEXTS = ["first", "двое\nстрок", "三番目 🙂", "a\u2028b"]
CLEAN = "".join(json.dumps({"id": n, "text": text}, ensure_ascii=False) + "\n" for n, text in enumerate(TEXTS))


def zstd(data):
    return pyarrow.compress(data, "zstd", asbytes=True)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.jsonl", CLEAN.encode()),
        ("bom.jsonl", CLEAN.encode("utf-8-sig")),
        ("wide.jsonl", CLEAN.encode("utf-16")),
        ("crlf.jsonl", CLEAN.replace("}\n", "}\r\n").encode()),
        ("blank.jsonl", ("\n" + CLEAN.replace("}\n", "}\n \n")).encode()),
        ("cut.jsonl", CLEAN.rstrip("\n").encode()),
        ("empty.jsonl", ('{"text": ""}\n' + CLEAN).encode()),
        ("nan.jsonl", CLEAN.replace('"id": 0', '"id": NaN').encode()),
        ("A.JSONL", CLEAN.encode()),
        ("a.jsonl.GZ", gzip.compress(CLEAN.encode("utf-8-sig"))),
        ("a.json.zst", zstd(CLEAN.encode()[:30]) + zstd(CLEAN.encode()[30:])),
        ("a.jsonl.bz2", bz2.compress(CLEAN.encode())),
        ("a.ndjson.xz", lzma.compress(CLEAN.encode())),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_json_lines_as_people_save_them(name, data, tmp_path):
    (tmp_path / name).write_bytes(data)
    assert documents(prepare(tmp_path / name, tmp_path / "out")) == TEXTS


@pytest.mark.parametrize("data", [b"one\n\ntwo\n", b"\xef\xbb\xbfone\r\n\r\ntwo", "one\n\ntwo\n\n".encode("utf-16")])
def test_text_as_people_save_it(data, tmp_path):
    (tmp_path / "A.TXT").write_bytes(data)
    assert documents(prepare(tmp_path / "A.TXT", tmp_path / "out")) == ["one\n\ntwo\n"]


def test_folders_globs_parquet_and_a_choice_of_field(tmp_path):
    (tmp_path / "in/deep").mkdir(parents=True)
    write_jsonl(tmp_path / "in/a.jsonl", [{"body": TEXTS[0]}])
    pyarrow.parquet.write_table(pyarrow.table({"n": [1, 2, 3], "body": TEXTS[1:]}), tmp_path / "in/deep/b.PARQUET", 2)
    (tmp_path / "in/README.md").write_text("not part of it")
    for index, inputs in enumerate([["in"], ["in/*.jsonl", "in/**/*.PARQUET", "in/a.jsonl"]]):
        assert (
            documents(prepare([tmp_path / name for name in inputs], tmp_path / f"in/out{index}", text_field="body"))
            == TEXTS
        )
        (tmp_path / f"in/out{index}").rename(tmp_path / f"out{index}")
    with pytest.raises(ValueError, match=r"b.PARQUET, row 1: no field 'text'; the record has n, body.*--text-field"):
        prepare(tmp_path / "in/deep", tmp_path / "out")


def test_megatron_files_keep_their_ids(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    def build(name, *ids):
        builder = IndexedDatasetBuilder(f"{tmp_path}/{name}.bin", dtype=np.int32)
        for document in ids:
            builder.add_document(np.array(document), [1, len(document) - 1])
        builder.finalize(f"{tmp_path}/{name}.idx")

    build("good", [1, 2, 3], [4, 253], [5, 6])
    for ending in ("bin", "idx"):
        (tmp_path / f"LOUD.{ending.upper()}").write_bytes((tmp_path / f"good.{ending}").read_bytes())
    for index, inputs in enumerate([["good"], ["good.bin", "good.idx"], ["LOUD.BIN"]]):
        dataset = prepare([tmp_path / name for name in inputs], tmp_path / f"out{index}")
        assert (all_tokens(dataset), dataset.manifest.documents) == ([1, 2, 3, 253, 4, 253, 5, 6, 253], 3)
    build("bad", [1, 2], [3, 256])
    with pytest.raises(ValueError, match=r"bad.bin, document 2: token id 256 is outside"):
        prepare(tmp_path / "bad.idx", tmp_path / "out")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "cut', "not valid JSON"),
        (b'{"txt": "a"}', r"no field 'text'.*Did you mean txt\?"),
        (b'{"text": 5}', "the field 'text' must hold text"),
        (b'["a"]', "a record must be an object"),
        (b'{"text": "caf\xe9"}', "byte 0xe9 is not UTF-8"),
        (b'{"text": [1, -1]}', "token id -1 is outside"),
        (b'{"text": "' + b"x" * 3000 + b'"}', "the record is larger than the limit"),
    ],
    ids=range(7),
)
def test_a_broken_record_is_named_or_skipped_and_counted(line, message, tmp_path, monkeypatch):
    monkeypatch.setattr(json_stream, "MAX_RECORD_BYTES", 1000)
    (tmp_path / "a.jsonl").write_bytes(b'{"text": "a"}\n\n' + line + b'\n{"text": "b"}\n')
    with pytest.raises(ValueError, match=f"a.jsonl:3: {message}"):
        prepare(tmp_path / "a.jsonl", tmp_path / "out")
    dataset = prepare(tmp_path / "a.jsonl", tmp_path / "out", skip_bad=True)
    assert (documents(dataset), dataset.manifest.skipped) == (["a", "b"], 1)


@pytest.mark.parametrize("compress", [gzip.compress, zstd])
def test_a_cut_archive_is_an_error(compress, tmp_path):
    data = compress(write_jsonl(tmp_path / "a.jsonl", sentences(9000)).read_bytes())
    (tmp_path / "a.jsonl").write_bytes(data[: len(data) // 2])
    with pytest.raises(ValueError, match=r"cut short"):
        prepare(tmp_path / "a.jsonl", tmp_path / "out", skip_bad=True)


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    """Three files that make many parts."""
    monkeypatch.setattr(prepare_module, "SMALLEST_PART", 2000)
    monkeypatch.setattr(prepare_module, "BATCH_BYTES", 1000)
    return [write_jsonl(tmp_path / f"{n}.jsonl", sentences(300, seed=n)) for n in range(3)]


def test_an_interrupted_job_resumes_without_repeating_its_work(corpus, tmp_path, monkeypatch):
    expected = prepare(corpus, tmp_path / "whole")
    seen = interrupt_encoding(monkeypatch, after=700)
    with pytest.raises(KeyboardInterrupt):
        prepare(corpus, tmp_path / "out", workers=1)
    seen.clear()
    assert prepare(corpus, tmp_path / "out").manifest.fingerprint == expected.manifest.fingerprint
    assert 0 < len(seen) < 450


def test_a_corrected_file_is_read_afresh(corpus, tmp_path):
    corpus[1].write_text(corpus[1].read_text() + "oops\n")
    with pytest.raises(ValueError, match=r"1.jsonl:301"):
        prepare(corpus, tmp_path / "out")
    write_jsonl(corpus[1], ["mended"])
    assert documents(prepare(corpus, tmp_path / "out")) == [*sentences(300, 0), "mended", *sentences(300, 2)]


@pytest.mark.parametrize("count", [2, 5])
def test_shares_in_any_order_make_one_dataset(count, corpus, tmp_path):
    results = [prepare(corpus, tmp_path / "out", share=(index, count)) for index in reversed(range(count))]
    assert results[:-1] == [None] * (count - 1)
    assert documents(results[-1]) == [text for n in range(3) for text in sentences(300, n)]


def test_nothing_of_the_users_is_overwritten(corpus, tmp_path):
    first = prepare(corpus, tmp_path / "out")
    assert prepare(corpus, tmp_path / "out").manifest == first.manifest
    with pytest.raises(ValueError, match=r"already holds a dataset of other inputs"):
        prepare(corpus[:1], tmp_path / "out")
    with pytest.raises(ValueError, match=r"already holds other files"):
        prepare(corpus, tmp_path)


def test_the_commands(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "abc"}\n{oops\n')
    command = ["data", "prepare", "a.jsonl", "--out", "out", "--tokenizer", "bytes"]
    assert "a.jsonl:2: not valid JSON" in refusal(*command, cwd=tmp_path)
    assert "has not finished" in refusal("data", "inspect", tmp_path)
    assert "skipped" in k3(*command, "--skip-bad", cwd=tmp_path).stderr
    described = k3_json("data", "inspect", tmp_path / "out", "--verify")
    assert (described["documents"], described["tokens"], described["skipped"]) == (1, 4, 1)


def test_a_file_without_a_known_ending_is_known_by_its_content(tmp_path):
    (tmp_path / "shard_00").write_bytes(gzip.compress(b'{"meta": {"body": "one"}}\n'))
    pyarrow.parquet.write_table(pyarrow.table({"meta": [{"body": b"two"}]}), tmp_path / "shard_01")
    (tmp_path / "notes").write_text("three\n")
    (tmp_path / "SHA256SUMS").write_text("not part of it")
    assert documents(prepare(tmp_path / "*", tmp_path / "out", text_field="meta.body")) == ["three\n", "one", "two"]


def test_what_would_be_lost_or_misread_is_refused(tmp_path):
    (tmp_path / "in").mkdir()
    with tarfile.open(tmp_path / "days.tgz", "w:gz") as archive:
        for name in ("2024.01.txt", "2024.02.txt"):
            archive.add(write_jsonl(tmp_path / "in/a.jsonl", [{"body": "a", "texts": ["b"]}]), name)
    (tmp_path / "a.xlsx").write_text("text\na\n")
    for name, message in [("days.tgz", "Unpack it"), ("a.xlsx", "is a spreadsheet"), ("in", "no field 'bdy'")]:
        with pytest.raises(ValueError, match=message):
            prepare(tmp_path / name, tmp_path / "out", text_field="bdy")
    (tmp_path / "in/b.jsonl").symlink_to("unmounted")
    assert "b.jsonl" in refusal("data", "prepare", tmp_path / "in", "--out", tmp_path / "out", "--tokenizer", "bytes")


def test_only_a_share_whose_own_files_changed_has_to_run_again(tmp_path):
    files = [write_jsonl(tmp_path / f"{name}.jsonl", [name]) for name in "ab"]
    command = ["data", "prepare", *files, "--out", tmp_path / "out", "--tokenizer", "bytes", "--share"]
    assert k3_json(*command, "0/2")["unfinished"] == ["1/2"]
    write_jsonl(files[0], ["c"])
    assert "0/2 (its files or options have changed)" in k3(*command, "1/2").stdout
    assert documents(prepare(files, tmp_path / "out", share=(0, 2))) == ["c", "b"]
