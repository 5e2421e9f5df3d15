import random

from k3train.data.detokenizer import StreamingDetokenizer
from k3train.data.tokenizer import load_tokenizer
from tests.support.tokenizers import hugging_face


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
        stream = StreamingDetokenizer(load_tokenizer(str(name)))
        assert [*map(stream.add, tokens), stream.flush()] == expected


def test_bytes_that_make_no_character_do_not_pile_up(monkeypatch):
    tokenizer = load_tokenizer("bytes")
    choose = random.Random(0).choice
    decoded = []
    pieces = [b"\x80" * 50, b"\xf0\x9f\x99" * 20, "\ufffd".encode() * 30, "🙂".encode(), b"\xe4", b"a"]
    tokens = b"".join(choose(pieces) for _ in range(100))
    decode = tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda ids: decoded.append(len(ids)) or decode(ids))
    stream = StreamingDetokenizer(tokenizer)
    assert "".join([*map(stream.add, tokens), stream.flush()]) == tokens.decode(errors="replace")
    assert max(decoded) < 40
