"""A record past its size limit is refused at the limit, and not at its end."""

import gzip
import tarfile

import pytest

from k3train.data.prepare.files import arrow, delimited, json_stream, webdataset
from k3train.posttrain.environments.problem_file import ProblemFile
from tests.support.corpora import prepare


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    for module in (json_stream, delimited, arrow, webdataset):
        monkeypatch.setattr(module, "MAX_RECORD_BYTES", 1000)
    monkeypatch.setattr(webdataset, "MAX_IMAGE_BYTES", 1000)


def cut_short(path, head):
    """Writes a huge record into a truncated gzip file, so that a reader that reads to its end gives another error."""
    path.write_bytes(gzip.compress(head + b"x" * (8 << 20))[:-100])
    return path


def header(kind):
    member = tarfile.TarInfo("a.txt")
    member.size = 2 << 30
    member.type = kind
    return member.tobuf()


@pytest.mark.parametrize(
    ("name", "head", "message"),
    [
        ("a.jsonl.gz", b'{"text": "', r"a.jsonl.gz:1: the record is larger .* --skip-bad"),
        ("a.jsonl.gz", b'{"text": "a"}\n{"text": "', "a.jsonl.gz:2: the record is larger"),
        ("a.json.gz", b'[{"text": "', "a record is too large"),
        ("a.tgz", header(tarfile.REGTYPE), "sample a: the sample is larger"),
        ("a.tgz", header(tarfile.GNUTYPE_LONGNAME), "a header is larger"),
        ("a.csv.gz", b"text\na\n", "a.csv.gz:3: the record is larger"),
    ],
    ids=range(6),
)
def test_a_corpus_is_not_read_past_the_limit(name, head, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        prepare(cut_short(tmp_path / name, head), tmp_path / "out")


def test_a_file_of_problems_is_not_read_past_the_limit(tmp_path):
    file = cut_short(tmp_path / "a.jsonl.gz", b'{"prompt": "')
    with pytest.raises(ValueError, match=r"a.jsonl.gz:1: the record is larger .* remove it"):
        list(ProblemFile(str(file)).rows())


def test_a_parquet_column_is_refused_by_its_size(tmp_path):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table({"text": ["a", "x" * 20_000]}), tmp_path / "a.parquet")
    with pytest.raises(ValueError, match="rows 1 to 2: the record is larger"):
        prepare(tmp_path / "a.parquet", tmp_path / "out")
