"""Sample conversations, and how they render."""

from tests.support.chats import assistant, call, result, user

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
