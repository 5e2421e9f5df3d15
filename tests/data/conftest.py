import pytest

from tests.support.chats import conversations
from tests.support.corpora import prepare, write_jsonl


@pytest.fixture
def rendered(tmp_path):
    """Prepares records as a dataset, and returns its conversations as `spelled` writes them."""

    def render(*records, **options):
        out = tmp_path / f"out{len(list(tmp_path.glob('out*')))}"
        return conversations(prepare(write_jsonl(tmp_path / "a.jsonl", records), out, **options))

    return render
