"""Prompts, and replies as they are read from their tokens."""

import json

import pytest

from k3train.data.chat.parser import ReplyParser
from k3train.data.chat.prompts import Prompt
from k3train.data.chat.system_prompts import DEFAULT_WORDING
from k3train.data.manifest import ChatStyle
from k3train.data.tokenizer import load_tokenizer
from tests.support.chat_samples import AGENT, ARGUMENTS, SIMPLE
from tests.support.corpora import noise, prepare, write_jsonl


def test_a_prompts_image_is_found_from_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    noise(56, 28).save("at 12:30.png")
    (tmp_path / "elsewhere").mkdir()
    write_jsonl(tmp_path / "elsewhere/a.json", [SIMPLE])
    prompt = Prompt("This?", ["at 12:30.png"], "elsewhere/a.json")
    assert len(prompt.encode(load_tokenizer("bytes"), ChatStyle(DEFAULT_WORDING, thinking=False)).items) == 1


def test_a_reply_is_read_back_from_its_tokens(tmp_path):
    dataset = prepare(write_jsonl(tmp_path / "a.jsonl", [{"messages": AGENT["messages"][:3]}]), tmp_path / "out")
    whole = (0, dataset.manifest.tokens)
    shown = []

    def read(tokens, thinking):
        reply = ReplyParser(load_tokenizer("bytes"), lambda *pair: shown.append(pair), thinking=thinking)
        for token in tokens:
            reply.add(int(token))
        return reply.message()

    message = read(dataset.tokens(*whole)[dataset.trained(*whole)], True)
    calls = [(c["function"]["name"], json.loads(c["function"]["arguments"])) for c in message["tool_calls"]]
    assert (message["reasoning_content"], message["content"]) == ("Hm", "")
    assert calls == [("add", ARGUMENTS), ('R&"D"', {})]
    assert shown[:2] == [("think", "H"), ("think", "m")] and shown[-1] == ("call", 'R&"D"({})')
    assert read([*b"a", 246, *b"odd", 248, *b"b", 247, *b"c"], False)["content"] == "a<|open|>odd<|sep|>b<|close|>c"
    headers = [b'call tool="f"', b'argument key="a"', b'argument key="b"', b'call tool="g"', b'argument key="c"']
    unclosed = read([token for header in headers for token in (246, *header, 248, *header[-2:-1])], False)
    assert [c["function"]["name"] for c in unclosed["invalid_tool_calls"]] == ["f", "g"] and not unclosed["tool_calls"]


def written(text):
    """Parses a reply that is written in the short signs of `spelled`."""
    reply = ReplyParser(load_tokenizer("bytes"), lambda *_: None, thinking=False)
    for token in (
        text.encode().replace("‹/".encode(), b"\xf7").replace("‹".encode(), b"\xf6").replace("›".encode(), b"\xf8")
    ):
        reply.add(token)
    return reply.message()


VALID_CALL = '‹call tool="stock" index="1"›‹argument key="n" type="number"›3‹/argument›‹/call›'


@pytest.mark.parametrize(
    ("old", "new", "error"),
    [
        ("‹argument", "›‹argement", "a stray <|sep|>"),
        ("‹argument", "‹argement", "no element 'argement'"),
        ("‹/argument›", "", "argument is not closed"),
        ("‹/call›", "", "call is not closed"),
        ("›3", "›three", "n is not valid JSON"),
        ("›3", "›NaN", "n is not valid JSON"),
        ("›3", "›[3]", "n is not of the type number"),
        ('key="n" ', "", "an argument has no key"),
        ('key="n"', "key=n", "the attributes of argument cannot be read"),
        ('tool="stock" ', "", "it names no tool"),
        ("‹/call›", '‹argument key="n"›4‹/argument›‹/call›', "the argument n is given twice"),
        ("‹/call›", "and 4‹/call›", "text outside its arguments"),
        ('‹call tool="stock" index="1"›', "", "argument cannot stand in tools"),
    ],
)
def test_a_call_that_breaks_the_format_is_not_passed_off_as_valid(old, new, error):
    message = written(f"Ok‹/response›‹tools›{VALID_CALL}{VALID_CALL.replace(old, new)}‹/tools›‹/message›")
    assert [call["function"] for call in message["tool_calls"]] == [{"name": "stock", "arguments": '{"n": 3}'}]
    (invalid,) = message["invalid_tool_calls"]
    assert error in invalid["error"] and invalid["id"] == "call_2" and message["content"] == "Ok"


def test_a_call_needs_its_place_among_the_tools():
    assert "invalid_tool_calls" not in written(f"‹/response›‹tools›{VALID_CALL}‹/tools›‹/message›")
    assert written(f"‹/response›{VALID_CALL}")["invalid_tool_calls"][0]["error"] == "call cannot stand in the reply"


def test_faults_around_the_calls():
    misspelt = VALID_CALL.replace("call", "cal").replace("argument", "arg")
    twice = '‹call tool="f"›‹json type="object"›{"a": 1, "a": 2}‹/json›‹/call›'
    for text in (
        f"‹tols›{misspelt}‹/tols›",
        f"‹tools›{VALID_CALL}",
        f"‹tools›{twice}‹/tools›",
        f"‹argement›‹tools›{VALID_CALL}‹/tools›",
    ):
        assert written(f"‹/response›{text}‹/message›")["invalid_tool_calls"], text
