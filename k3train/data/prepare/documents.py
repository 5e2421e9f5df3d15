"""Decides what a record holds, and reads it: a plain document, a list of messages, or a prompt with its reply."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from k3train.data.chat.template import Conversation, Message
from k3train.data.prepare import dialects
from k3train.data.prepare.conversations import conversation_of
from k3train.data.prepare.masks import check_preference, check_weight, flags_in
from k3train.data.prepare.messages import lists_messages, messages_in, read_messages
from k3train.data.prepare.options import SWITCH_WORDS
from k3train.data.prepare.plain import segments
from k3train.data.prepare.questions import Question, posed
from k3train.data.prepare.records import BrokenRecord, Fields, LeftOut, Segment, shown, unpacked
from k3train.data.prepare.tracking import TrackedObject, as_text, is_empty


@dataclass(frozen=True, slots=True)
class Document:
    content: list[Segment] | Conversation
    unread: Collection[str] = ()  # The record's fields that had no effect on it.


class BrokenConversation(BrokenRecord):
    """A broken record that is clearly meant as a conversation."""


def read_document(value: Any, fields: Fields) -> Document:
    """Reads a parsed record. One with a text is plain, whatever else it has, unless the text field lists messages."""
    if lists_messages(value):
        value = {fields.text: value}
    if not isinstance(value, dict):
        raise BrokenRecord(f'a record must be an object such as {{"text": "..."}}, not a {type(value).__name__}')
    if len(value) == 1 and fields.text == "text" and isinstance(value.get("text"), str):
        return Document([value["text"]])
    record = TrackedObject(value, fields.ignored)
    check_weight(record)
    try:
        conversation = _conversation(record, fields)
    except BrokenRecord as error:
        raise BrokenConversation(error) from None
    return Document(conversation or segments(record, fields), set(record.unread()))


def _conversation(record: TrackedObject, fields: Fields) -> Conversation | None:
    messages = _messages(record, fields)
    if messages is None:
        return None
    check_preference(record)
    _apply_listed_masks(messages, record)
    conversation = conversation_of(messages, record, fields)
    if not any(message.trained for message in conversation.messages):
        replies = any(message.role == "assistant" for message in conversation.messages)
        raise BrokenRecord(
            f"nothing to train on: {'every reply has weight 0' if replies else 'there is no assistant message'}"
        )
    return conversation


def _messages(record: TrackedObject, fields: Fields) -> list[Message] | None:
    """The record's messages, if it is a conversation."""
    if fields.text != "text" or not is_empty(record.peek("text")):
        return _in_chosen_field(record, fields)
    if isinstance(record.peek("texts") or record.peek("content"), list):
        return None
    for name in dialects.MESSAGE_FIELDS:
        # Plain corpora also use the name "contents".
        if record.peek(name) is not None and (name != "contents" or messages_in(record, name)):
            return _listed(record, name, fields)
    if record.key("text"):
        return None
    reply = record.first_filled(*dialects.REPLY_FIELDS)
    if reply and (record.first_filled(*dialects.PROMPT_FIELDS) or messages_in(record, reply)):
        return _prompt_and_reply(record, reply, fields)
    if any(map(record.key, dialects.PROMPT_FIELDS)) and any(map(record.key, dialects.REPLY_FIELDS)):
        raise LeftOut("have no prompt" if reply else "have no reply")
    if any(record.key(name) and record.peek(name) is None for name in dialects.MESSAGE_FIELDS):
        raise LeftOut("have no messages")
    return None


def _in_chosen_field(record: TrackedObject, fields: Fields) -> list[Message] | None:
    """The messages in the text field. JSON text counts only in a field that is named for messages, or in a CSV file."""
    name = fields.text
    body = record.peek(name)
    if name in dialects.MESSAGE_FIELDS and isinstance(body, str) and body.lstrip().startswith("[{"):
        return _listed(record, name, fields)
    if not (lists_messages(body) if name == "text" else messages_in(record, name)):
        return None
    return _prompt_and_reply(record, name, fields) if name in dialects.REPLY_FIELDS else _listed(record, name, fields)


def _listed(record: TrackedObject, name: str, fields: Fields) -> list[Message]:
    """A list of messages. If it ends in a question, the record may have the reply in a field of its own."""
    messages = read_messages(record.get(name), record, name, fields)
    reply = record.first_filled(*dialects.REPLY_FIELDS)
    is_reference = reply in dialects.REFERENCE_FIELDS and any(message.role == "assistant" for message in messages)
    if reply and messages[-1].role in ("user", "tool") and not is_reference:
        messages += _reply(record, reply, None, fields)
    return messages


def _prompt_and_reply(record: TrackedObject, reply: str, fields: Fields) -> list[Message]:
    """The messages of a record with a field for its reply. Replies within the prompt are not trained on."""
    name = record.first_filled(*dialects.PROMPT_FIELDS)
    replies = read_messages(listed, record, reply, fields) if (listed := messages_in(record, reply)) else None
    if replies and (name is None or replies[0].role in ("system", "user")):  # They begin with the prompt.
        return replies
    assert name
    given = as_text(record.get(name))
    if listed := messages_in(record, name):
        prompt = read_messages(listed, record, name, fields)
        for message in prompt:
            message.trained = False
        return [*prompt, *_reply(record, reply, None, fields)]
    if not isinstance(given, str):
        raise BrokenRecord(f"the field {name!r} must hold text or messages, not {shown(given)}")
    question = posed(given, record)
    asking = Message("user", [question.text], number=1)
    return [*_history(record, fields), asking, *_reply(record, reply, question, fields)]


def _history(record: TrackedObject, fields: Fields) -> list[Message]:
    """The earlier turns of a record in Alpaca's form: pairs of a prompt and a reply."""
    name = record.first_filled(*dialects.HISTORY_FIELDS)
    pairs = unpacked(record.get(name), name) if name else None
    if not (name and pairs):
        return []
    if lists_messages(pairs):
        return read_messages(pairs, record, name, fields)
    if not isinstance(pairs, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise BrokenRecord(f"{name} must list pairs of a prompt and a reply, not {shown(pairs)}")
    roles = ("user", "assistant")
    turns = [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]
    return read_messages(turns, record, name, fields)


def _reply(record: TrackedObject, name: str, question: Question | None, fields: Fields) -> list[Message]:
    given = as_text(record.get(name))
    if listed := messages_in(record, name):
        return read_messages(listed, record, name, fields)
    is_number = type(given) in (int, float) or (record.has_only_text and given.isdecimal())
    if question and question.choices and is_number:
        given = _choice_at(given, question)
    if isinstance(given, int | float):
        given = str(given)
    if not isinstance(given, str):
        raise BrokenRecord(f"the field {name!r} must hold one reply, as text or messages, not {shown(given)}")
    reply = {"role": "assistant", "content": given}
    for thinking in dialects.RECORD_THINKING_FIELDS:
        thought = record.peek(thinking)
        if isinstance(thought, str) and thought.strip() and thought.lower() not in SWITCH_WORDS:
            reply["reasoning_content"] = record.get(thinking)
            break
    return read_messages([reply], record, name, fields)


def _choice_at(number: float | str, question: Question) -> str:
    """The letter of the choice at an index from 0."""
    labels = list(question.choices)
    index = float(number)
    at_index = labels[int(index)] if index.is_integer() and 0 <= index < len(labels) else None
    with_value = next((label for label, text in question.choices.items() if text == f"{index:g}"), None)
    # Beside choices that are text, a number that is no text is an index.
    may_be_value = with_value and (isinstance(number, str) or question.has_numbers)
    if may_be_value and at_index not in (None, with_value):
        raise BrokenRecord(f"the answer {number} could be an index from 0, or the choice {with_value}. Give its letter")
    if not (label := at_index or with_value):
        raise BrokenRecord(f"the answer {number} is no index, from 0, of its {len(labels)} choices")
    return label


def _lists_booleans(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, bool) for item in value)


def _apply_listed_masks(messages: list[Message], record: TrackedObject) -> None:
    """Obeys a mask beside the messages, which has an entry for each message or for each reply."""
    for name in filter(record.key, (*dialects.MASK_FIELDS, *dialects.PREFERENCE_FIELDS)):
        if name in dialects.PREFERENCE_FIELDS and not _lists_booleans(record.peek(name)):
            continue  # A list of classes.
        flags = flags_in(record, name)
        if flags is None:
            continue
        replies = [message for message in messages if message.role in dialects.REPLY_ROLES]
        masked = next((group for group in (messages, replies) if len(group) == len(flags)), None)
        if masked is None:
            raise BrokenRecord(
                f"{name} has {len(flags)} entries for {len(messages)} messages, of which {len(replies)} are replies"
            )
        for message, flag in zip(masked, flags, strict=True):
            message.trained = message.trained and flag
