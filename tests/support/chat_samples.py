"""Sample conversations, and how they render."""

import pytest

from tests.support.chats import assistant, call, conversations, result, user
from tests.support.corpora import prepare, write_jsonl

FUNCTIONS = [{"name": "add", "parameters": {"b": "é", "a": 1}}, {"name": 'R&"D"', "description": "d"}]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
ARGUMENTS = {"s": 'a "b"', "n": 1.5, "on": True, "list": [1, "é"], "map": {"k": 2}}
AGENT = {
    "tools": TOOLS,
    "messages": [
        {"role": "system", "content": "Be brief."},
        user("Go"),
        assistant(None, reasoning_content="Hm", tool_calls=[call("add", ARGUMENTS, "x"), call('R&"D"', "", "y")]),
        result("second", "y"),
        result("first", "x"),
        assistant("Done"),
    ],
}
END = "‹/message›¶"
SIMPLE = {"messages": [user("Hi"), assistant("Yo")]}
HI = f'‹message role="user"›Hi{END}'
YO = f'‹message role="assistant"›‹response›«Yo‹/response›{END}»'


@pytest.fixture
def rendered(tmp_path):
    def render(*records, **options):
        out = tmp_path / f"out{len(list(tmp_path.glob('out*')))}"
        return conversations(prepare(write_jsonl(tmp_path / "a.jsonl", records), out, **options))

    return render
