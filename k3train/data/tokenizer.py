"""Tokenizers: bytes, a Hugging Face ``tokenizer.json``, or a tiktoken file such as K3's.

Text never yields a special id, whatever it spells. So the end id marks the ends of documents and nothing else.
"""

from __future__ import annotations

import base64
import codecs
import functools
import itertools
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import xxhash

from k3train.data.manifest import BYTES, MANIFEST, TOKENIZER_FOLDER, Manifest, TokenizerInfo
from k3train.errors import InputError
from k3train.storage import StoragePath, locate

MEDIA_BEGIN = "<|media_begin|>"
MEDIA_CONTENT = "<|media_content|>"
MEDIA_END = "<|media_end|>"
MEDIA_PAD = "<|media_pad|>"
END_OF_MESSAGE = "<|end_of_msg|>"
OPEN = "<|open|>"
CLOSE = "<|close|>"
SEPARATOR = "<|sep|>"
_EOS = "[EOS]"
_CONFIG = "tokenizer_config.json"
_SPECIAL_TOKENS = "special_tokens_map.json"
# The files that a serving engine needs beside the vocabulary. They are copied, never run.
TOKENIZER_FILES = re.compile(
    r"(tokeniz\w*|encoding\w*|special_tokens_map|added_tokens|chat_template)\.(json|py|jinja)|tiktoken\.model"
)


class Tokenizer(ABC):
    """Converts between text and token ids. `load_tokenizer` makes one."""

    info: TokenizerInfo
    special: dict[str, int]  # The id of each special token, by its spelling.
    files: dict[str, bytes]  # What a dataset or an export stores of the tokenizer, by file name.

    @abstractmethod
    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Returns the ids of each text, with no special id among them."""

    @abstractmethod
    def _decode_text(self, ids: list[int]) -> str:
        """Decodes ids that are all ordinary tokens of the vocabulary."""

    @abstractmethod
    def _in_vocabulary(self, token: int) -> bool:
        """Returns whether the vocabulary has this id."""

    @abstractmethod
    def _text_bytes(self, tokens: list[int]) -> list[int] | None:
        """Returns the UTF-8 bytes that each ordinary token adds to a text, or None if the tokens do not tell."""

    def byte_counts(self) -> np.ndarray | None:
        """Returns the UTF-8 bytes of text that each id stands for, or None if they are unknown. A special id has 0."""
        tokens = [token for token in range(self.info.vocab_size) if self.name_of(token) is None]
        sizes = self._text_bytes(tokens)
        if sizes is None:
            return None
        counts = np.zeros(self.info.vocab_size, np.int32)
        counts[tokens] = sizes
        return counts

    @functools.cached_property
    def _names(self) -> dict[int, str]:
        return {number: name for name, number in self.special.items()}

    def name_of(self, token: int) -> str | None:
        """Returns the spelling of a special id, or None for an id that is text.

        A model may have more ids than its tokenizer. Those count as reserved special tokens.
        """
        return self._names.get(token) or (None if self._in_vocabulary(token) else f"<|reserved_token_{token}|>")

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text of the ids. Special ids are spelled out, and bytes that are not UTF-8 become U+FFFD."""
        runs = itertools.groupby(ids, self.name_of)
        return "".join(name * len(list(run)) if name else self._decode_text(list(run)) for name, run in runs)


def load_tokenizer(name: str, split_pattern: str | None = None, *, stored: TokenizerInfo | None = None) -> Tokenizer:
    """Loads ``bytes``, a file, a model's or a dataset's folder, or a model's name on the Hugging Face hub.

    `split_pattern` replaces K3's regular expression for a tiktoken file. `stored` is what a dataset or a checkpoint has
    recorded of this tokenizer. It decides the end id, whatever the tokenizer's files declare.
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
    """Reads the tokenizer's files from a file and its neighbours, from a folder, or from the hub."""
    place = locate(name)

    def files_in(folder: StoragePath) -> dict[str, bytes]:
        return {file: (folder / file).read_bytes() for file in folder.names() if TOKENIZER_FILES.fullmatch(file)}

    if place.is_file():
        data = place.read_bytes().removeprefix(codecs.BOM_UTF8)
        main = "tokenizer.json" if data.lstrip().startswith(b"{") else "tiktoken.model"
        others = files_in(place.parent) if place.name == main else {}
        return {k: v for k, v in others.items() if k not in ("tokenizer.json", "tiktoken.model")} | {main: data}
    for folder in (place, place / TOKENIZER_FOLDER):
        files = files_in(folder)
        if files.keys() & {"tokenizer.json", "tiktoken.model"}:
            return files
    # OWNER/MODEL. The first dot in MODEL must be followed by a digit, so that a mistyped file name does not match.
    is_hub_name = re.fullmatch(r"\w[\w.-]*/\w[\w-]*(\.\d[\w.-]*)?", name)
    if is_hub_name and not place.names() and not place.parent.names():
        return _from_hub(name)
    raise InputError(
        f"--tokenizer {name}: expected bytes, a tokenizer.json or tiktoken file, a folder with tokenizer.json or "
        "tiktoken.model, or OWNER/MODEL on the Hugging Face hub"
    )


def _from_hub(name: str) -> dict[str, bytes]:
    """Downloads whichever of the tokenizer's files a model on the Hugging Face hub has."""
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


def _read_json(name: str, files: dict[str, bytes], file: str) -> dict[str, Any]:
    try:
        return dict(json.loads(files.get(file, b"{}")))
    except (ValueError, TypeError) as error:
        raise InputError(f"--tokenizer {name}: {file} is not a JSON object: {error}") from None


def _declared_end(name: str, files: dict[str, bytes]) -> str | None:
    """Returns the ``eos_token`` that the files beside a vocabulary declare, if any."""
    for file in (_CONFIG, _SPECIAL_TOKENS):
        declared = _read_json(name, files, file).get("eos_token")
        token = declared.get("content") if isinstance(declared, dict) else declared
        if token:
            return str(token)
    return None


def _fingerprint(*content: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())


# UTF-8 never uses the bytes from 245 up, so the special ids fit into a vocabulary of 256.
_BYTE_SPECIALS = [END_OF_MESSAGE, OPEN, CLOSE, SEPARATOR, MEDIA_BEGIN, MEDIA_CONTENT, MEDIA_END]
_BYTE_SPECIAL_IDS = dict(zip([*_BYTE_SPECIALS, "[BOS]", _EOS, MEDIA_PAD, "[PAD]"], range(245, 256), strict=True))


def _byte_files() -> dict[str, bytes]:
    """Returns the byte tokenizer's files in Hugging Face format, which spells each byte as a printable character."""
    # This is GPT-2's byte-level alphabet. A printable byte stands for itself, and the others for U+0100 and up.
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
    """One token for each UTF-8 byte. It needs no tokenizer library."""

    def __init__(self) -> None:
        self.info = BYTES
        self.special = _BYTE_SPECIAL_IDS
        self.files = _byte_files()

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def _decode_text(self, ids: list[int]) -> str:
        return bytes(ids).decode(errors="replace")

    def _in_vocabulary(self, token: int) -> bool:
        return token < self.info.vocab_size

    def _text_bytes(self, tokens: list[int]) -> list[int]:
        return [1] * len(tokens)


def _load_with_library(definition: dict[str, Any]) -> tuple[Any, Callable[[Sequence[str]], list[np.ndarray]]]:
    """Returns the library's tokenizer, and a function that encodes texts without matching special tokens in them.

    ``tokenizers`` 1.0 has a new API. The old one is supported too, since ``transformers`` requires a version below 1.
    """
    import tokenizers

    library: Any = tokenizers.Tokenizer.from_str(json.dumps(definition))
    if hasattr(library, "compile"):
        compiled = library.compile()

        def encode(texts: Sequence[str]) -> list[np.ndarray]:
            encodings = compiled.encode_batch(texts, add_special_tokens=False, encode_special_tokens=True)
            return [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]

        return compiled, encode

    def encode_before_1_0(texts: Sequence[str]) -> list[np.ndarray]:
        encodings = library.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]

    library.encode_special_tokens = True
    return library, encode_before_1_0


class _HuggingFace(Tokenizer):
    """A ``tokenizer.json``, run by the ``tokenizers`` library. An `eos_id` of None is looked up in its files."""

    _USUAL_ENDS = (_EOS, "<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")

    def __init__(self, name: str, files: dict[str, bytes], eos_id: int | None) -> None:
        self.files = files
        definition: dict[str, Any] = _read_json(name, files, "tokenizer.json") | {"truncation": None, "padding": None}
        try:
            self._library, self._encode_batch = _load_with_library(definition)
        except ImportError:
            raise
        except Exception as error:  # The library raises plain Exception.
            raise InputError(f"--tokenizer {name} is not a Hugging Face tokenizer: {error}") from None
        vocabulary = self._library.get_vocab(with_added_tokens=True)
        self.special = {
            t["content"]: vocabulary[t["content"]] for t in definition.get("added_tokens") or [] if t["special"]
        }
        size = max(vocabulary.values(), default=-1) + 1
        declared = _declared_end(name, files)
        if eos_id is None:
            usual = (self.special[end] for end in self._USUAL_ENDS if end in self.special)
            # The declared end token comes first, then the usual spellings. With neither, the next free id serves.
            eos_id = int(vocabulary.get(declared, next(usual, size)))
        if declared and vocabulary.get(declared) == eos_id:
            self.special[declared] = eos_id
        fingerprint = _fingerprint(vocabulary, definition["model"].get("merges"), definition.get("normalizer"), eos_id)
        self.info = TokenizerInfo(name, fingerprint, max(size, eos_id + 1), eos_id, self.special.get(MEDIA_PAD))
        unknown = definition["model"].get("unk_id", vocabulary.get(definition["model"].get("unk_token")))
        self._reserved = np.zeros(self.info.vocab_size, bool)  # The ids that text must not yield.
        self._reserved[[number for number in self.special.values() if number != unknown] + [eos_id]] = True
        # Matches after the first character of a special token's spelling. Text that is split there cannot yield it.
        self._inside_special = "|".join(f"(?<={re.escape(t[:1])})(?={re.escape(t[1:])})" for t in self.special)

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        encoded = self._encode_batch(texts)
        # A word-level or unigram vocabulary can match a special token's spelling as an ordinary word.
        if encoded and self._reserved.take(np.concatenate(encoded)).any():
            for index in (index for index, ids in enumerate(encoded) if self._reserved[ids].any()):
                ids = np.concatenate(self._encode_batch(re.split(self._inside_special, texts[index])))
                encoded[index] = ids[~self._reserved[ids]]
        return encoded

    def _decode_text(self, ids: list[int]) -> str:
        return self._library.decode(ids, skip_special_tokens=False)

    def _in_vocabulary(self, token: int) -> bool:
        return self._library.id_to_token(token) is not None

    def _text_bytes(self, tokens: list[int]) -> list[int] | None:
        definition = json.loads(self.files["tokenizer.json"])
        model = definition["model"]
        steps = _step_types([definition.get(part) for part in ("normalizer", "pre_tokenizer", "decoder")])
        added = {token["content"] for token in definition.get("added_tokens") or []}
        is_byte_level = "ByteLevel" in steps and not model.get("end_of_word_suffix")
        drops_spaces = bool(steps & {"Whitespace", "WhitespaceSplit", "BertPreTokenizer"})
        # Without a decoder the library joins tokens by spaces, which is right only if each is a whole word.
        decodes = bool(definition.get("decoder")) or (drops_spaces and model.get("type") == "WordLevel")
        if drops_spaces and not (decodes or is_byte_level or "Metaspace" in steps):
            return None
        spellings = [self._library.id_to_token(token) for token in tokens]
        # A decoder may treat the first and the last token apart, so each is decoded between two plain ones.
        plain = next((token for token, text in zip(tokens, spellings, strict=True) if text.isalnum()), tokens[0])
        frame = len(self._decode_text([plain, plain]).encode())

        def size(token: int, spelling: str) -> int:
            if model.get("byte_fallback") and re.fullmatch(r"<0x[0-9A-F]{2}>", spelling):
                return 1
            if is_byte_level:  # A token may be part of a character, so it cannot be decoded. Each letter is a byte.
                return len(spelling.encode()) if spelling in added else len(spelling)
            if decodes:
                return len(self._decode_text([plain, token, plain]).encode()) - frame
            return len(spelling.replace("\u2581", " ").encode())

        return list(map(size, tokens, spellings))


def _step_types(part: Any) -> set[str]:
    """Returns the types of the steps in a part of a ``tokenizer.json``, at any depth."""
    if isinstance(part, dict):
        return {str(part.get("type"))} | _step_types(list(part.values()))
    return set().union(*map(_step_types, part)) if isinstance(part, list) else set()


# The regular expression by which K3's tokenizer splits text before it merges bytes.
K3_PATTERN = "|".join(
    [
        # A run of Chinese characters.
        r"[\p{Han}]+",
        # A word of other letters, with its capitals first. It may have one space or symbol before it, and an English
        # contraction after it. The first form needs a lower-case letter, and the second a capital. Letters without case
        # count as both.
        *(
            rf"[^\r\n\p{{L}}\p{{N}}]?[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]{upper}"
            rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]{lower}(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
            for upper, lower in ("*+", "+*")
        ),
        # Up to three digits; then punctuation; then three forms of white space.
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)


class _Tiktoken(Tokenizer):
    """A tiktoken file. As in K3, 256 special ids follow the file's tokens.

    A ``tokenizer_config.json`` beside the file may name them.
    """

    _SPECIAL_IDS = 256
    # Where K3 has these tokens, counted from the first special id.
    _K3_OFFSETS = {_EOS: 1, MEDIA_BEGIN: 18, MEDIA_CONTENT: 19, MEDIA_END: 20, MEDIA_PAD: 21}  # noqa: RUF012
    _CHAT_OFFSETS = {END_OF_MESSAGE: 2, OPEN: 3, CLOSE: 4, SEPARATOR: 5}  # noqa: RUF012
    # K3's tokenizer cuts text at these lengths, and the cuts change the tokens.
    _LONGEST_TEXT = 400_000
    _LONGEST_RUN = 25_000
    # A whole run of white space, or of anything else, that is longer than `_LONGEST_RUN`.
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
        named = _read_json(name, files, _CONFIG).get("added_tokens_decoder", {})
        self.special = {text: base + place for text, place in self._K3_OFFSETS.items()}
        self.special |= {text: base + n for text, n in self._CHAT_OFFSETS.items() if str(base + n) not in named}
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

    def _split_long(self, text: str) -> Iterator[str]:
        """Splits a long text, and each long run of spaces or of other characters, where K3's tokenizer does."""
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
        return np.concatenate(
            [self._encoding.encode_to_numpy(cut, disallowed_special=()) for cut in self._split_long(text)]
        )

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [self._encode(text) for text in texts]

    def _decode_text(self, ids: list[int]) -> str:
        return self._encoding.decode(ids)

    def _in_vocabulary(self, token: int) -> bool:
        return token in self._ranks

    def _text_bytes(self, tokens: list[int]) -> list[int]:
        return [len(self._encoding.decode_single_token_bytes(token)) for token in tokens]
