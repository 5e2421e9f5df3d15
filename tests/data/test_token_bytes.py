"""The bytes that tokens stand for add up to those of the text that they were made from."""

import base64
import json
import shutil

import pytest

from k3train.data.token_bytes import token_bytes
from k3train.data.tokenizer import load_tokenizer
from tests.support.corpora import all_tokens, prepare, write_jsonl
from tests.support.tokenizers import hugging_face

TEXT = "the café 中文 🙂 the\n [EOS] cafés"
FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "never", "split": True}


def write(path, model, **parts):
    end = {"id": len(model["vocab"]), "content": "</s>", "special": True, **FLAGS}
    added = [end, {"id": end["id"] + 1, "content": "文", "special": False, **FLAGS}]
    path.write_text(json.dumps({"version": "1.0", "added_tokens": added, "model": model, **parts}))
    return path


def bpe(pieces, merges=(), **more):
    pieces = dict.fromkeys([*pieces, *("".join(pair) for pair in merges)])
    return {"type": "BPE", "vocab": {piece: n for n, piece in enumerate(pieces)}, "merges": list(merges), **more}


def tiktoken(path):
    pieces = [bytes([byte]) for byte in range(256)] + [b"th", b"the", "中".encode()[:2], "🙂".encode()[2:]]
    path.write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(piece), n) for n, piece in enumerate(pieces)))
    return path


def byte_level(path):
    own = json.loads(load_tokenizer("bytes").files["tokenizer.json"])
    letters = [piece for piece in own["model"]["vocab"] if len(piece) == 1]
    model = bpe(letters, [["t", "h"], ["Ġ", "th"], ["ä", "¸"], ["f", "Ã"]])  # The last two end inside a character.
    return write(path, model, pre_tokenizer=own["pre_tokenizer"], decoder=own["decoder"])


def byte_fallback(path):
    """As Llama 2's, whose decoder strips the text's first space."""
    model = bpe([*(f"<0x{n:02X}>" for n in range(256)), *"▁thecafé"], [["▁", "c"], ["f", "é"]], byte_fallback=True)
    steps = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    return write(path, model, pre_tokenizer=METASPACE, decoder={"type": "Sequence", "decoders": steps})


def unigram(path, **parts):
    pieces = ["?", *sorted(set(TEXT) - set(" 文")), "▁", "▁café", "the"]
    model = {"type": "Unigram", "unk_id": 0, "vocab": [[piece, -1.0] for piece in pieces]}
    return write(path, model, pre_tokenizer=METASPACE, **parts)


KINDS = {
    "bytes": lambda _: "bytes",
    "tiktoken": tiktoken,
    "byte level": byte_level,
    "byte fallback": byte_fallback,
    "unigram": lambda path: unigram(path, decoder=METASPACE),
    "no decoder": unigram,
}


def counted(tmp_path, tokenizer, text):
    dataset = prepare(write_jsonl(tmp_path / "text.jsonl", [text]), tmp_path / "data", tokenizer)
    sizes = token_bytes(dataset, 1000)
    assert len(sizes) == 1000 and not sizes[dataset.manifest.tokenizer.vocab_size :].any()
    return sizes[all_tokens(dataset)].tolist()


@pytest.mark.parametrize("kind", KINDS)
def test_a_documents_tokens_have_its_bytes_and_its_end_has_none(tmp_path, kind):
    *sizes, end = counted(tmp_path, KINDS[kind](tmp_path / "vocabulary"), TEXT)
    assert sum(sizes) == len(TEXT.encode()) and min(sizes) > 0 and end == 0
    assert kind == "bytes" or max(sizes) > 1


def test_a_word_has_the_space_before_it(tmp_path):
    words = hugging_face(tmp_path / "words.json", {"?": 0, "the": 1, "café": 2, "</s>": 3}, ["</s>"])
    assert counted(tmp_path, words, "the café") == [4, 6, 0]


def test_a_piece_that_continues_a_word_has_no_space(tmp_path):
    model = {"type": "WordPiece", "vocab": {"?": 0, "café": 1, "##s": 2}, "unk_token": "?"}
    model |= {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    decoder = {"type": "WordPiece", "prefix": "##", "cleanup": True}
    pieces = write(tmp_path / "pieces.json", model, pre_tokenizer={"type": "WhitespaceSplit"}, decoder=decoder)
    assert counted(tmp_path, pieces, "cafés") == [6, 1, 0]


def test_the_bytes_are_unknown_without_the_files_or_where_tokens_lose_the_spaces(tmp_path):
    text = write_jsonl(tmp_path / "text.jsonl", ["a b"])
    lossy = write(tmp_path / "lossy.json", bpe("ab"), pre_tokenizer={"type": "Whitespace"})
    assert token_bytes(prepare(text, tmp_path / "lossy", lossy), 10) is None
    dataset = prepare(text, tmp_path / "data", tiktoken(tmp_path / "vocabulary"))
    shutil.rmtree(tmp_path / "data/tokenizer")
    assert token_bytes(dataset, 1000) is None
