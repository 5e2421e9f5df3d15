import pytest

from k3train.config.fields import Section
from scripts.config_docs import PAGE, render, table


class HalfDescribed(Section):
    first: int = 1
    second: int = 2
    """Only this one."""


def test_every_field_is_described_and_the_page_is_up_to_date():
    page = PAGE.read_text(encoding="utf-8")
    assert render(page) == page, "run: python -m scripts.config_docs"


def test_a_stale_row_is_rewritten():
    page = PAGE.read_text(encoding="utf-8")
    stale = page.replace("| `seq_len` | 8192 |", "| `seq_len` | 4096 |")
    assert stale != page and render(stale) == render(page)


def test_a_field_without_a_description_is_named():
    with pytest.raises(ValueError, match=r"HalfDescribed needs a docstring .*: first$"):
        table(HalfDescribed)


def test_a_section_without_a_table_is_named():
    with pytest.raises(ValueError, match=r"needs a line <!-- keys: rl\.tasks -->"):
        render(PAGE.read_text(encoding="utf-8").replace("<!-- keys: rl.tasks -->\n", ""))
