"""Versioned JSON records: what is stored, and what a reader makes of a newer or damaged file."""

from dataclasses import dataclass

import pytest

from k3train.errors import InputError
from k3train.storage import locate
from k3train.storage.records import Count, RecordFormat

FORMAT = RecordFormat(version=2, name="k3train-example")


@dataclass(frozen=True)
class Example:
    step: Count


@pytest.fixture
def file(tmp_path):
    return locate(tmp_path / "example.json")


def test_a_record_is_stored_under_its_format_and_version(file):
    FORMAT.write(file, {"step": 3})
    assert file.read_bytes() == b'{\n "format": "k3train-example",\n "version": 2,\n "step": 3\n}\n'
    assert FORMAT.read_as(file, Example) == FORMAT.read_informational(file, Example) == Example(3)


def test_a_format_without_a_name_stores_only_its_version(file):
    RecordFormat(version=1).write(file, {"step": 3})
    assert RecordFormat(version=1).read(file) == {"version": 1, "step": 3}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "has format version 3, and this k3train reads 2. Upgrade it."),
        ({"version": "3"}, "is damaged: its version is not 2"),
        ({"version": 1}, "is damaged: its version is not 2"),
        ({"format": "other", "version": 3}, "is damaged: its format is not k3train-example"),
        ({"step": -1}, "is damaged: step: "),
    ],
)
def test_an_essential_record_raises_where_an_informational_one_is_skipped(change, message, file):
    file.write_json(FORMAT.with_header({"step": 3}) | change)
    with pytest.raises(InputError, match=f"example.json {message}"):
        FORMAT.read_as(file, Example)
    assert FORMAT.read_informational(file, Example) is None


def test_a_missing_informational_record_is_skipped(file):
    assert FORMAT.read_informational(file, Example) is None


def test_advice_is_given_for_damage_but_not_for_a_newer_version(file):
    advising = RecordFormat(version=1, if_damaged="Delete it.")
    for content in (b"{", b"{}", b'{"version": 1}'):
        file.write_bytes(content)
        with pytest.raises(InputError, match=r"\. Delete it\.$"):
            advising.read_as(file, Example)
    file.write_json({"version": 2})
    with pytest.raises(InputError, match=r"Upgrade it\.$"):
        advising.read_as(file, Example)
