"""Converts between the harness's texts and token ids, as ``transformers`` does with the files of an export."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from k3train.checkpoint.serving_files import ServingFiles
from k3train.data.chat.jinja import chat_template
from k3train.data.chat.system_prompts import DEFAULT_WORDING
from k3train.data.manifest import ChatStyle
from k3train.data.tokenizer import END_OF_MESSAGE, load_tokenizer
from k3train.errors import InputError
from k3train.orchestrator.pretrained_source import PretrainedSource

_GENERATION_FILE = "generation_config.json"
_CUT_HERE = "\x00cut here"  # Marks the end of a reply that the model is to continue.


class ModelText:
    """A model's tokenizer and chat template.

    Unlike in training data, a special token's spelling in a text gives its id, since a chat template writes them so.

    Attributes:
        prefix_id: The context of a text's first token: the start token, or else the end token.
        stop_ids: The ids that end a generation.
    """

    def __init__(self, source: PretrainedSource) -> None:
        name = source.tokenizer_name()
        if name is None:
            raise InputError(f"{source.path} has no tokenizer. Copy its tokenizer's files to {source.files}.")
        self.tokenizer = load_tokenizer(name, stored=source.trained_with)
        info = self.tokenizer.info
        if source.trained_with and source.trained_with.fingerprint != info.fingerprint:
            raise InputError(
                f"{source.path} was trained with the tokenizer {source.trained_with.name}, and the one in "
                f"{source.files} is another, or needs a --split-pattern of its own"
            )
        self._source = source
        special = self.tokenizer.special
        longest_first = sorted(special, key=len, reverse=True)
        self._spellings = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        declared = (self._json(file).get("bos_token") for file in ("tokenizer_config.json", "special_tokens_map.json"))
        start = next(filter(None, declared), "")
        self._start_token: str = start["content"] if isinstance(start, dict) else start
        self.prefix_id = special.get(self._start_token, info.eos_id)
        self._before, self._after = _added_ids(self._json("tokenizer.json").get("post_processor") or {})
        self.stop_ids = {info.eos_id, *_declared_stop_ids(source)}

    def _json(self, name: str) -> dict[str, Any]:
        return json.loads(self.tokenizer.files.get(name, b"{}"))

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Returns the ids of a text, within those that its tokenizer adds to every text unless it has its start."""
        pieces = self._spellings.split(text)  # Texts, with a spelling between each two.
        first, *others = self.tokenizer.encode(pieces[::2])
        ids = first.tolist()
        for spelling, following in zip(pieces[1::2], others, strict=True):
            ids += [self.tokenizer.special[spelling], *following.tolist()]
        has_start = bool(self._start_token) and text.startswith(self._start_token)
        return [*self._before, *ids, *self._after] if add_special_tokens and not has_start else ids

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text of the ids, without special tokens."""
        return self.tokenizer.decode([token for token in ids if self.tokenizer.name_of(token) is None])

    def check_chat(self) -> None:
        """Raises `InputError` unless the tokenizer can write conversations."""
        if END_OF_MESSAGE not in self.tokenizer.special:
            raise InputError(f"the chat template needs {END_OF_MESSAGE}, which {self._source.path} has no token for")

    @functools.cached_property
    def _template(self) -> Any:
        """The template that an export has. A model that records no chat style is taken for the released K3."""
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        def refuse(reason: str) -> None:
            raise InputError(f"a task's conversation does not fit the chat template: {reason}")

        environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        environment.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)
        style = self._source.style or ChatStyle(DEFAULT_WORDING, thinking=True)
        return environment.from_string(chat_template(style, self.tokenizer), {"raise_exception": refuse})

    def render_chat(self, messages: Sequence[Mapping[str, str]], *, add_generation_prompt: bool) -> str:
        """Returns a conversation as a prompt for a new reply, or else for the rest of its last message."""
        if add_generation_prompt:
            return self._template.render(messages=messages, add_generation_prompt=True)
        *earlier, last = messages
        marked = {**last, "content": last["content"] + _CUT_HERE}
        return self._template.render(messages=[*earlier, marked]).rpartition(_CUT_HERE)[0]


def _declared_stop_ids(source: PretrainedSource) -> list[int]:
    """Returns the end tokens in an export's ``generation_config.json``, or in that which a checkpoint's would have."""
    file = source.files / _GENERATION_FILE
    if source.trained_with:
        settings = json.loads(ServingFiles(source.model, source.trained_with, source.files).files[_GENERATION_FILE])
    else:
        settings = file.read_json() if file.is_file() else {"eos_token_id": source.model.eos_token_id}
    ids = settings.get("eos_token_id")
    return [ids] if isinstance(ids, int) else ids or []


def _added_ids(processor: dict[str, Any]) -> tuple[list[int], list[int]]:
    """Returns the ids that the post-processor of a ``tokenizer.json`` puts before and after a text."""
    before: list[int] = []
    after: list[int] = []
    for step in processor.get("processors", [processor]):
        side = before
        for piece in step.get("single", ()):
            if "SpecialToken" in piece:
                side += step["special_tokens"][piece["SpecialToken"]["id"]]["ids"]
            else:
                side = after
    return before, after
