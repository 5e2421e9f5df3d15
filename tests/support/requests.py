"""Seeded random chat requests in OpenAI's form, with all the options that K3's format has."""

import json
import random

from k3train.data.prepare.encode import DatasetKind, Encoder
from k3train.data.prepare.parsing.conversations import read_conversation
from k3train.data.prepare.records import ParseOptions
from k3train.storage import locate

_TEXTS = ["Hi", " é三🙂 ", 'a "b" & \\c\\n', "two\nlines\t", "{x}, [y]: z", "<b>it's</b>"]
_SCHEMA = {"type": "object", "required": ["b"], "properties": {"b": {"default": None}, "Z": {"enum": ["é", 1]}}}


def _value(generator, depth=0):
    scalars = [generator.choice(_TEXTS), "", -7, 1.5, 10**24, True, False, None]
    if depth == 2 or generator.random() < 0.6:
        return generator.choice(scalars)
    items = [_value(generator, depth + 1) for _ in range(generator.randrange(3))]
    return generator.choice([items, dict(zip(_TEXTS, items, strict=False))])


def _tool(name):
    return {"type": "function", "function": {"name": name, "description": _TEXTS[2], "parameters": _SCHEMA}}


def _reply(generator):
    """Returns a reply, and the results of some or all of its calls in any order."""
    reply = {"role": "assistant", "content": generator.choice([*_TEXTS, ""])}
    if generator.random() < 0.4:
        reply[generator.choice(["reasoning_content", "reasoning"])] = generator.choice(_TEXTS)
    calls = []
    for number in range(generator.choice([0, 0, 1, 3])):
        arguments = {key: _value(generator) for key in generator.sample(["b", "Z"], generator.randrange(3))}
        forms = [arguments, json.dumps(arguments), json.dumps(arguments, ensure_ascii=False, indent=1), '{"cut']
        function = {"name": generator.choice(["add", 'R&"D"']), "arguments": generator.choice(forms)}
        calls.append({"id": f"c{number}", "type": "function", "function": function})
    answered = generator.sample(calls, generator.randint(1, len(calls))) if calls else []
    results = [{"role": "tool", "tool_call_id": call["id"], "content": generator.choice(_TEXTS)} for call in answered]
    return [reply | ({"tool_calls": calls} if calls else {}), *results]


def random_request(seed):
    """Returns the messages of a request, and the keyword arguments for a chat template."""
    generator = random.Random(seed)
    systems = [[], [{"role": "system", "content": "Be brief."}], [{"role": "system", "tools": [_tool("more")]}]]
    messages = generator.choice(systems)
    for turn in range(generator.randint(1, 3)):
        if turn:
            messages += _reply(generator)
        text = generator.choice(_TEXTS)
        content = generator.choice([text, [{"type": "text", "text": text}, {"type": "text", "text": "!"}]])
        messages.append({"role": "user", "content": content} | generator.choice([{}, {"name": 'A&"B'}]))
    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": _SCHEMA}}
    keywords = generator.choice(
        [{"thinking": False}, {"thinking": True, "thinking_effort": generator.choice(["low", "max"])}]
    )
    keywords |= generator.choice([{}, {"tools": [_tool("add"), _tool('R&"D"')]}])
    keywords |= generator.choice([{}, {"tool_choice": "required"}, {"tool_choice": "none"}, {"tool_choice": "auto"}])
    keywords |= generator.choice([{}, {"response_format": {"type": "json_object"}}, {"response_format": schema}])
    return messages, keywords


def our_prompt(messages, keywords, tokenizer, wording):
    """Returns the ids that k3train's own encoder gives a request."""
    conversation = read_conversation(messages, keywords, ParseOptions("text", True, locate(".")))
    return Encoder(tokenizer, 0, DatasetKind.CHAT, wording).prompt(conversation).tokens.tolist()
