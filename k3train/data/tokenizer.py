"""Tokenizers: bytes, a Hugging Face ``tokenizer.json``, or a tiktoken file such as K3's.

Text never yields a special id, whatever it spells. So the end id marks the edges of documents and nothing else.
"""

from __future__ import annotations

import base64
import functools
import itertools
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import xxhash

from k3train.data.manifest import MANIFEST, TOKENIZER_FOLDER, Manifest, TokenizerInfo
from k3train.data.sources import BYTES
from k3train.errors import InputError
from k3train.storage import StoragePath, locate

MEDIA_BEGIN, MEDIA_CONTENT, MEDIA_END, MEDIA_PAD = (f"<|media_{name}|>" for name in ("begin", "content", "end", "pad"))
END_OF_MESSAGE, OPEN, CLOSE, SEPARATOR = (f"<|{name}|>" for name in ("end_of_msg", "open", "close", "sep"))
_EOS = "[EOS]"
_CONFIG = "tokenizer_config.json"
_SPECIAL_TOKENS = "special_tokens_map.json"
# The files that a serving engine needs beside the vocabulary. They are copied, never run.
TOKENIZER_FILES = re.compile(
    r"(tokeniz\w*|encoding\w*|special_tokens_map|added_tokens|chat_template)\.(json|py|jinja)|tiktoken\.model"
)


class Tokenizer(ABC):
    info: TokenizerInfo
    special: dict[str, int]
    files: dict[str, bytes]

    @abstractmethod
    def encode(self, texts: Sequence[str]) -> list[np.ndarray]: ...

    @abstractmethod
    def _text(self, ids: list[int]) -> str: ...

    @abstractmethod
    def _has(self, token: int) -> bool: ...

    @functools.cached_property
    def _names(self) -> dict[int, str]:
        return {number: name for name, number in self.special.items()}

    def name_of(self, token: int) -> str | None:
        """Of an id that is not text. A model may have more ids than its tokenizer."""
        return self._names.get(token) or (None if self._has(token) else f"<|reserved_token_{token}|>")

    def decode(self, ids: Sequence[int]) -> str:
        """Special ids are spelled out, and bytes that are not UTF-8 become U+FFFD."""
        runs = itertools.groupby(ids, self.name_of)
        return "".join(name * len(list(run)) if name else self._text(list(run)) for name, run in runs)


def load_tokenizer(name: str, split_pattern: str | None = None, *, stored: TokenizerInfo | None = None) -> Tokenizer:
    """Loads ``bytes``, a file, a model's or a dataset's folder, or a model's name on the Hugging Face hub.

    What a dataset or a checkpoint has `stored` decides the end id, whatever the tokenizer's files declare.
    """
    files = {} if name == "bytes" else _find_files(name)
    if "tiktoken.model" in files:
        return _Tiktoken(name, files, split_pattern or K3_PATTERN)
    if split_pattern:
        raise InputError(f"--split-pattern applies to a tiktoken file, and {name} is not one")
    if not files or files["tokenizer.json"] == _byte_files()["tokenizer.json"]:
        return _Bytes()
    if stored is None and (locate(name) / MANIFEST).is_file() and (locate(name) / TOKENIZER_FOLDER).names():
        stored = Manifest.read(locate(name)).tokenizer
    return _HuggingFace(name, files, stored.eos_id if stored else None)


def _find_files(name: str) -> dict[str, bytes]:
    place = locate(name)

    def beside(folder: StoragePath) -> dict[str, bytes]:
        return {file: (folder / file).read_bytes() for file in folder.names() if TOKENIZER_FILES.fullmatch(file)}

    if place.is_file():
        data = place.read_bytes().removeprefix(b"\xef\xbb\xbf")
        main = "tokenizer.json" if data.lstrip().startswith(b"{") else "tiktoken.model"
        others = beside(place.parent) if place.name == main else {}
        return {k: v for k, v in others.items() if k not in ("tokenizer.json", "tiktoken.model")} | {main: data}
    for folder in (place, place / TOKENIZER_FOLDER):
        if (files := beside(folder)).keys() & {"tokenizer.json", "tiktoken.model"}:
            return files
    if not place.names() and not place.parent.names() and re.fullmatch(r"\w[\w.-]*/\w[\w-]*(\.\d[\w.-]*)?", name):
        return _from_hub(name)
    raise InputError(
        f"--tokenizer {name}: expected bytes, a tokenizer.json or tiktoken file, a folder with tokenizer.json or "
        "tiktoken.model, or OWNER/MODEL on the Hugging Face hub"
    )


def _from_hub(name: str) -> dict[str, bytes]:
    from huggingface_hub import hf_hub_download

    files = {}
    failure = ""
    for file in ("tokenizer.json", "tiktoken.model", _CONFIG, _SPECIAL_TOKENS):
        try:
            files[file] = locate(hf_hub_download(name, file)).read_bytes()
        except Exception as error:  # The hub's client has a class for each of many causes.
            failure = failure or str(error).strip().splitlines()[0]
    if files.keys() <= {_CONFIG, _SPECIAL_TOKENS}:
        raise InputError(f"--tokenizer {name} is not a path here, and the Hugging Face hub did not give it: {failure}")
    return files


def _json(name: str, files: dict[str, bytes], file: str) -> dict[str, Any]:
    try:
        return dict(json.loads(files.get(file, b"{}")))
    except (ValueError, TypeError) as error:
        raise InputError(f"--tokenizer {name}: {file} is not a JSON object: {error}") from None


def _declared_end(name: str, files: dict[str, bytes]) -> str | None:
    """The ``eos_token`` that the files beside a vocabulary declare."""
    for file in (_CONFIG, _SPECIAL_TOKENS):
        declared = _json(name, files, file).get("eos_token")
        if token := declared.get("content") if isinstance(declared, dict) else declared:
            return str(token)
    return None


def _fingerprint(*content: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())


# UTF-8 never uses the bytes from 245 up, so the special ids fit into a vocabulary of 256.
_BYTE_SPECIALS = [END_OF_MESSAGE, OPEN, CLOSE, SEPARATOR, MEDIA_BEGIN, MEDIA_CONTENT, MEDIA_END]
_BYTE_SPECIAL_IDS = dict(zip([*_BYTE_SPECIALS, "[BOS]", _EOS, MEDIA_PAD, "[PAD]"], range(245, 256), strict=True))


def _byte_files() -> dict[str, bytes]:
    """The byte tokenizer in Hugging Face's form, for export. That form spells each byte as a printable character."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    vocabulary = {chr(byte if byte in printable else 256 + others.index(byte)): byte for byte in range(245)}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": number, "content": text, **flags} for text, number in _BYTE_SPECIAL_IDS.items()],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary | _BYTE_SPECIAL_IDS, "merges": []},
    }
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "[BOS]",
        "eos_token": _EOS,
        "pad_token": "[PAD]",
    }
    return {"tokenizer.json": json.dumps(tokenizer).encode(), _CONFIG: json.dumps(config).encode()}


class _Bytes(Tokenizer):
    def __init__(self) -> None:
        self.info = BYTES
        self.special = _BYTE_SPECIAL_IDS
        self.files = _byte_files()

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def _text(self, ids: list[int]) -> str:
        return bytes(ids).decode(errors="replace")

    def _has(self, token: int) -> bool:
        return token < self.info.vocab_size


class _HuggingFace(Tokenizer):
    _USUAL_ENDS = (_EOS, "<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")

    def __init__(self, name: str, files: dict[str, bytes], eos_id: int | None) -> None:
        import tokenizers

        self.files = files
        definition: dict[str, Any] = _json(name, files, "tokenizer.json") | {"truncation": None, "padding": None}
        try:
            self._library: Any = tokenizers.Tokenizer.from_str(json.dumps(definition))
            # From version 1.0, the library encodes with a compiled form.
            self._compiled = self._library.compile() if hasattr(self._library, "compile") else None
        except Exception as error:  # The library raises plain Exception.
            raise InputError(f"--tokenizer {name} is not a Hugging Face tokenizer: {error}") from None
        if self._compiled is None:
            self._library.encode_special_tokens = True
        vocabulary = (self._compiled or self._library).get_vocab(with_added_tokens=True)
        self.special = {
            t["content"]: vocabulary[t["content"]] for t in definition.get("added_tokens") or [] if t["special"]
        }
        size = max(vocabulary.values(), default=-1) + 1
        declared = _declared_end(name, files)
        if eos_id is None:
            usual = (self.special[end] for end in self._USUAL_ENDS if end in self.special)
            # A tokenizer with no end token gets the next free id as one.
            eos_id = int(vocabulary.get(declared, next(usual, size)))
        if declared and vocabulary.get(declared) == eos_id:
            self.special[declared] = eos_id
        fingerprint = _fingerprint(vocabulary, definition["model"].get("merges"), definition.get("normalizer"), eos_id)
        self.info = TokenizerInfo(name, fingerprint, max(size, eos_id + 1), eos_id, self.special.get(MEDIA_PAD))
        unknown = definition["model"].get("unk_id", vocabulary.get(definition["model"].get("unk_token")))
        self._reserved = np.zeros(self.info.vocab_size, bool)
        self._reserved[[number for number in self.special.values() if number != unknown] + [eos_id]] = True
        # After the first character of a special token's spelling.
        self._inside_special = "|".join(f"(?<={re.escape(t[:1])})(?={re.escape(t[1:])})" for t in self.special)

    def _ids(self, texts: Sequence[str]) -> list[np.ndarray]:
        if self._compiled is None:
            return [
                np.array(e.ids, np.uint32) for e in self._library.encode_batch_fast(texts, add_special_tokens=False)
            ]
        encodings = self._compiled.encode_batch(texts, add_special_tokens=False, encode_special_tokens=True)
        return [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        encoded = self._ids(texts)
        # A word-level or unigram vocabulary can match a special token's spelling as an ordinary word.
        if encoded and self._reserved.take(np.concatenate(encoded)).any():
            for index in (index for index, ids in enumerate(encoded) if self._reserved[ids].any()):
                ids = np.concatenate(self._ids(re.split(self._inside_special, texts[index])))
                encoded[index] = ids[~self._reserved[ids]]
        return encoded

    def _text(self, ids: list[int]) -> str:
        return (self._compiled or self._library).decode(ids, skip_special_tokens=False)

    def _has(self, token: int) -> bool:
        return (self._compiled or self._library).id_to_token(token) is not None


K3_PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        *(
            rf"[^\r\n\p{{L}}\p{{N}}]?[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]{upper}"
            rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]{lower}(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
            for upper, lower in ("*+", "+*")
        ),
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)


class _Tiktoken(Tokenizer):
    """As in K3, 256 special ids follow the file's tokens. ``tokenizer_config.json`` beside the file may name them."""

    _SPECIAL_IDS = 256
    _K3_PLACES = {_EOS: 1, MEDIA_BEGIN: 18, MEDIA_CONTENT: 19, MEDIA_END: 20, MEDIA_PAD: 21}  # noqa: RUF012
    _CHAT_PLACES = {END_OF_MESSAGE: 2, OPEN: 3, CLOSE: 4, SEPARATOR: 5}  # noqa: RUF012
    # K3's tokenizer cuts text at these lengths, and the cuts change the tokens.
    _LONGEST_TEXT = 400_000
    _LONGEST_RUN = 25_000
    _LONG_RUN = re.compile(rf"(?<!\s)\s{{{_LONGEST_RUN + 1},}}|(?<!\S)\S{{{_LONGEST_RUN + 1},}}")

    def __init__(self, name: str, files: dict[str, bytes], pattern: str) -> None:
        import tiktoken

        self.files = files
        ranks = {}
        for number, line in enumerate(files["tiktoken.model"].splitlines(), 1):
            try:
                if line.strip():
                    token, rank = line.split()
                    ranks[base64.b64decode(token, validate=True)] = int(rank)
            except ValueError:
                raise InputError(f"--tokenizer {name}: line {number} is not a base64 token and its rank") from None
        if len(set(ranks.values())) != len(ranks) or any(bytes([byte]) not in ranks for byte in range(256)):
            raise InputError(f"--tokenizer {name}: a tiktoken file needs all 256 single bytes, and no rank twice")
        base = max(ranks.values()) + 1
        named = _json(name, files, _CONFIG).get("added_tokens_decoder", {})
        self.special = {text: base + place for text, place in self._K3_PLACES.items()}
        self.special |= {text: base + n for text, n in self._CHAT_PLACES.items() if str(base + n) not in named}
        self._ranks = frozenset(ranks.values())
        self.special |= {token["content"]: int(number) for number, token in named.items()}
        if clash := [text for text, number in self.special.items() if number < base]:
            raise InputError(f"--tokenizer {name}: {_CONFIG} gives {clash[0]} an id that the tiktoken file uses")
        try:
            self._encoding = tiktoken.Encoding(name, pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
        except ValueError as error:
            raise InputError(f"--split-pattern is not a valid regular expression: {error}") from None
        size = max(base + self._SPECIAL_IDS, max(self.special.values()) + 1)
        fingerprint = _fingerprint({token.hex(): rank for token, rank in ranks.items()}, pattern, self.special[_EOS])
        self.info = TokenizerInfo(name, fingerprint, size, self.special[_EOS], self.special[MEDIA_PAD])

    def _cuts(self, text: str) -> Iterator[str]:
        for start in range(0, len(text), self._LONGEST_TEXT):
            piece = text[start : start + self._LONGEST_TEXT]
            last = 0
            for run in self._LONG_RUN.finditer(piece):
                for cut in range(run.start() + self._LONGEST_RUN, run.end(), self._LONGEST_RUN):
                    yield piece[last:cut]
                    last = cut
            yield piece[last:]

    def _encode(self, text: str) -> np.ndarray:
        if len(text) <= self._LONGEST_RUN:
            return self._encoding.encode_to_numpy(text, disallowed_special=())
        return np.concatenate([self._encoding.encode_to_numpy(cut, disallowed_special=()) for cut in self._cuts(text)])

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [self._encode(text) for text in texts]

    def _text(self, ids: list[int]) -> str:
        return self._encoding.decode(ids)

    def _has(self, token: int) -> bool:
        return token in self._ranks
