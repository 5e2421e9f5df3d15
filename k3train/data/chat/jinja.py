"""Exports K3's chat format as a Jinja template, with which serving engines prompt an exported model."""

from __future__ import annotations

import itertools
import json
from importlib import resources

from k3train.data.chat.template import Conversation, Message, RenderedChat, ToolCall
from k3train.data.manifest import ChatStyle
from k3train.data.prepare.parsing.dialects import EFFORTS
from k3train.data.tokenizer import Tokenizer

TEMPLATE_FILE = "chat_template.jinja"
# The conversation that `merges_across_pieces` tokenizes in both ways.
_SAMPLE = Conversation(
    [
        Message("user", ["Hello"]),
        Message("assistant", [], calls=[ToolCall("get_time", {"city": "Oslo"})]),
        Message("tool", ["Noon"], name="get_time"),
    ]
)


def chat_template(style: ChatStyle, tokenizer: Tokenizer) -> str:
    """Returns the template's text, with the style's wording and the tokenizer's special tokens set at its top."""
    settings = {
        "wording": style.wording,
        "usually_thinks": style.thinking,
        "can_think": style.can_think,
        "efforts": EFFORTS,
        "special_tokens": sorted(tokenizer.special, key=tokenizer.special.__getitem__),
    }
    lines = [f"{{%- set {name} = {json.dumps(value, ensure_ascii=False)} -%}}\n" for name, value in settings.items()]
    return "".join(lines) + (resources.files(__package__) / TEMPLATE_FILE).read_text(encoding="utf-8")


def merges_across_pieces(style: ChatStyle, tokenizer: Tokenizer) -> bool:
    """Returns whether a serving engine would get other token ids from the template than training did.

    Training tokenizes each piece of a tag alone. An engine tokenizes the rendered text, where pieces may merge.
    """
    pieces = [piece for piece, _ in RenderedChat(_SAMPLE, tokenizer.special, style.wording, prompt=True).pieces]
    for is_text, run in itertools.groupby(pieces, lambda piece: isinstance(piece, str)):
        texts = list(map(str, run)) if is_text else []
        apart = [token for ids in tokenizer.encode(texts) for token in ids.tolist()]
        if texts and apart != tokenizer.encode(["".join(texts)])[0].tolist():
            return True
    return False
