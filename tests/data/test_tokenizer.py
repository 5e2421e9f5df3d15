import base64
import json

import pytest
import tokenizers

from k3train import load_config
from k3train.data.sources import check_sources
from k3train.data.tokenizer import load_tokenizer
from tests.support.corpora import all_tokens, prepare, write_jsonl
from tests.support.tokenizers import hugging_face

WORDS = {b"he": 256, b"ll": 257, b"hell": 258, b"hello": 259, b"aa": 260, b"qx": 65535, b"qy": 65536}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """A folder like the release's, with as many ids."""
    folder = tmp_path_factory.mktemp("release")
    ranks = {bytes([byte]): byte for byte in range(256)} | WORDS
    taken = set(ranks.values())
    ranks |= {b"\xff" + rank.to_bytes(3): rank for rank in range(163584) if rank not in taken}
    (folder / "tiktoken.model").write_bytes(b"".join(b"%s %d\r\n" % (base64.b64encode(t), r) for t, r in ranks.items()))
    named = {"163585": {"content": "[EOS]"}, "163586": {"content": "<|end_of_msg|>"}}
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": named}))
    return folder


def encode(tokenizer, text):
    return tokenizer.encode([text])[0].tolist()


def test_k3s_tokenizer(release):
    tokenizer = load_tokenizer(str(release))
    assert (tokenizer.info.vocab_size, tokenizer.info.eos_id, tokenizer.info.media_id) == (163840, 163585, 163605)
    assert encode(tokenizer, "hello") == [259]
    assert max(encode(tokenizer, "[EOS] <|end_of_msg|><|media_pad|>")) < 163584
    # A run is cut every 25,000 characters, which here splits a pair that would merge.
    assert encode(tokenizer, " b" + "a" * 25000)[-2:] == [97, 97]
    assert load_tokenizer(str(release / "tiktoken.model")).info.fingerprint == tokenizer.info.fingerprint


def test_large_ids_survive_and_ids_outside_the_vocabulary_are_refused(release, tmp_path):
    corpus = write_jsonl(tmp_path / "a.jsonl", ["qx", "qy", {"text": [163839, 0]}])
    dataset = prepare(corpus, tmp_path / "out", release)
    assert all_tokens(dataset) == [65535, 163585, 65536, 163585, 163839, 0, 163585]
    with pytest.raises(ValueError, match=r"token id 163839, outside .*model.vocab_size=256"):
        check_sources(load_config("tiny", [f"data.sources=[{dataset.folder}]"]))
    with pytest.raises(ValueError, match=r"b.jsonl:1: token id 163840 is outside"):
        prepare(write_jsonl(tmp_path / "b.jsonl", [{"text": [163840]}]), tmp_path / "bad", release)
    with pytest.raises(ValueError, match=r"cannot blend different tokenizers"):
        check_sources(
            load_config("tiny", ["model.preset=k3", f"data.sources=[{dataset.folder},builtin:python-stdlib]"])
        )
    assert load_tokenizer(str(dataset.folder)).info.fingerprint == dataset.manifest.tokenizer.fingerprint


def test_a_hugging_face_tokenizer_neither_truncates_nor_yields_its_end_token(tmp_path):
    corpus = write_jsonl(tmp_path / "a.jsonl", ["a b a b c", "a </s> b"])
    with_end = hugging_face(tmp_path / "tokenizer.json", {"?": 0, "a": 1, "b": 2, "</s>": 3}, ["</s>"])
    tokens = all_tokens(prepare(corpus, tmp_path / "out", with_end.parent))
    assert tokens[:6] == [1, 2, 1, 2, 0, 3] and tokens.count(3) == 2
    without = hugging_face(tmp_path / "other.json", {"?": 0, "a": 1, "b": 2}, [])
    assert all_tokens(prepare(corpus, tmp_path / "out2", without)) == [1, 2, 1, 2, 0, 3, 1, 0, 2, 3]


def test_the_exported_byte_tokenizer_gives_our_ids():
    ours = load_tokenizer("bytes")
    text = "def f():\n\t'naïve 三 🙂'\0"
    theirs = tokenizers.Tokenizer.from_str(ours.files["tokenizer.json"].decode())
    theirs = theirs.compile() if hasattr(theirs, "compile") else theirs
    assert theirs.encode(text).ids == encode(ours, text) == list(text.encode())
    assert theirs.token_to_id("[EOS]") == ours.info.eos_id


@pytest.mark.parametrize(
    ("content", "message"), [("{}", "not a Hugging Face"), ("YQ== 0\nnope", "line 2"), (None, "expected bytes")]
)
def test_a_wrong_tokenizer_is_explained(content, message, tmp_path):
    if content:
        (tmp_path / "file").write_text(content)
    with pytest.raises(ValueError, match=message):
        load_tokenizer(str(tmp_path / "file"))


def test_the_declared_end_token_counts_unless_a_dataset_was_made_with_another(tmp_path):
    folder = tmp_path / "t"
    folder.mkdir()
    hugging_face(folder / "tokenizer.json", {"?": 0, "a": 1, "<stop>": 2}, [])
    old = prepare(write_jsonl(tmp_path / "a.jsonl", ["a"]), tmp_path / "old", folder)
    for place in (folder, tmp_path / "old/tokenizer"):
        (place / "special_tokens_map.json").write_text('{"eos_token": {"content": "<stop>"}}')
    tokenizer = load_tokenizer(str(folder))
    assert (tokenizer.info.eos_id, old.manifest.tokenizer.eos_id) == (2, 3)
    assert 2 not in tokenizer.encode(["a <stop>"])[0]
    for same in (load_tokenizer(str(old.folder)), load_tokenizer(str(folder), stored=old.manifest.tokenizer)):
        assert same.info.fingerprint == old.manifest.tokenizer.fingerprint
