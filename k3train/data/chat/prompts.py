"""A prompt's tokens and pictures, made exactly as those of training data are."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from k3train.data.chat.system_prompts import OUR_WORDING
from k3train.data.manifest import ChatStyle
from k3train.data.prepare.compression import decoded
from k3train.data.prepare.conversations import read_conversation
from k3train.data.prepare.dialects import MESSAGE_FIELDS
from k3train.data.prepare.encode import THINKING, DatasetKind, Encoded, Encoder
from k3train.data.prepare.plain import segments
from k3train.data.prepare.records import BrokenRecord, Fields, check_encoding, parse_json
from k3train.data.prepare.tracking import TrackedObject
from k3train.data.tokenizer import Tokenizer
from k3train.errors import InputError
from k3train.storage import locate


@dataclass(frozen=True)
class Prompt:
    text: str | None = None
    images: Sequence[str] = ()
    messages: str | None = None  # A file. The text is a last user message after those.
    system: str | None = None
    thinking: bool | None = None
    effort: str | None = None
    max_patches: int = 65536

    @property
    def needs_chat(self) -> bool:
        return any(value is not None for value in (self.messages, self.system, self.thinking, self.effort))

    def encode(self, tokenizer: Tokenizer, style: ChatStyle | None) -> Encoded:
        """As a conversation if there is a `style`."""
        kind = DatasetKind.CHAT if style else DatasetKind.TEXT
        encoder = Encoder(tokenizer, self.max_patches, kind, style.wording if style else OUR_WORDING)
        pictures = [path if path.startswith("data:") or "://" in path else str(locate(path)) for path in self.images]
        try:
            check_encoding(f"{self.text}{self.system}")
            if style:
                return self._chat(encoder, style, pictures)
            record = TrackedObject({"text": self.text or "", "images": pictures})
            return encoder.text(segments(record, Fields("text", True, locate("."))))
        except BrokenRecord as error:
            raise InputError(f"{self.messages or 'the prompt'}: {error}") from None

    def _chat(self, encoder: Encoder, style: ChatStyle, pictures: list[str]) -> Encoded:
        record = self._record()
        folder = locate(self.messages).parent if self.messages else locate(".")
        fields = Fields("text", True, folder)
        listed = TrackedObject(record).get(*MESSAGE_FIELDS)
        conversation = read_conversation(listed, record, fields) if self.messages else None
        if self.text is not None or pictures:
            turn = read_conversation([{"role": "user", "content": self.text or ""}], {"images": pictures}, fields)
            if conversation:
                conversation.messages += turn.messages
            conversation = conversation or turn
        assert conversation
        if self.system:
            conversation.messages[:0] = read_conversation(
                [{"role": "system", "content": self.system}], {}, fields
            ).messages
        if self.effort:
            conversation.thinking = True
            conversation.effort = self.effort
        if self.thinking is not None:
            conversation.thinking = self.thinking
        if conversation.thinking is None:
            conversation.thinking = conversation.thinks or style.thinking
        return encoder.prompt(conversation)

    def _record(self) -> dict[str, Any]:
        if self.messages is None:
            return {}
        with locate(self.messages).open() as stream:
            value = parse_json(decoded(stream).read())
        return value if isinstance(value, dict) and "role" not in value else {"messages": value}


def thinks(prompt: Encoded) -> bool:
    return bool(prompt.chat[THINKING])
