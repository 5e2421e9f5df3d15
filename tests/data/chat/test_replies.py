"""Prompts, and replies as they are read from their tokens."""

import json
import random

from k3train.data.chat.prompts import Prompt
from k3train.data.chat.reply import Reply
from k3train.data.chat.wording import OUR_WORDING
from k3train.data.decoding import TextStream
from k3train.data.manifest import ChatStyle
from k3train.data.tokenizer import load_tokenizer
from tests.data.chat.test_format import AGENT, ARGUMENTS, SIMPLE
from tests.data.test_tokenizer import hugging_face
from tests.support.corpora import noise, prepare, write_jsonl


def test_a_prompts_picture_is_found_from_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    noise(56, 28).save("at 12:30.png")
    (tmp_path / "elsewhere").mkdir()
    write_jsonl(tmp_path / "elsewhere/a.json", [SIMPLE])
    prompt = Prompt("This?", ["at 12:30.png"], "elsewhere/a.json")
    assert len(prompt.encode(load_tokenizer("bytes"), ChatStyle(OUR_WORDING, thinking=False)).items) == 1


def test_a_reply_is_read_back_from_its_tokens(tmp_path):
    dataset = prepare(write_jsonl(tmp_path / "a.jsonl", [{"messages": AGENT["messages"][:3]}]), tmp_path / "out")
    whole, shown = (0, dataset.manifest.tokens), []

    def read(tokens, thinking):
        reply = Reply(load_tokenizer("bytes"), lambda *pair: shown.append(pair), thinking=thinking)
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
    assert [c["function"]["arguments"] for c in unclosed["tool_calls"]] == ['{"a": "a", "b": "b"}', '{"c": "c"}']


def test_text_streams_in_whole_characters(tmp_path):
    words = hugging_face(tmp_path / "t.json", {"?": 0, "a": 1, "b": 2, "</s>": 3}, ["</s>"])
    cases = [
        (
            "bytes",
            [*"a三🙂".encode(), 0xE4, 253, 0xE4],
            ["a", "", "", "三", "", "", "", "🙂", "", "\ufffd[EOS]", "", "\ufffd"],
        ),
        (words, [1, 2, 1, 3, 9], ["a", " b", " a", "</s>", "<|reserved_token_9|>", ""]),
    ]
    for name, tokens, expected in cases:
        stream = TextStream(load_tokenizer(str(name)))
        assert [*map(stream.add, tokens), stream.flush()] == expected


def test_bytes_that_make_no_character_do_not_pile_up(monkeypatch):
    tokenizer, choose, decoded = load_tokenizer("bytes"), random.Random(0).choice, []
    pieces = [b"\x80" * 50, b"\xf0\x9f\x99" * 20, "\ufffd".encode() * 30, "🙂".encode(), b"\xe4", b"a"]
    tokens, decode = b"".join(choose(pieces) for _ in range(100)), tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda ids: decoded.append(len(ids)) or decode(ids))
    stream = TextStream(tokenizer)
    assert "".join([*map(stream.add, tokens), stream.flush()]) == tokens.decode(errors="replace")
    assert max(decoded) < 40
