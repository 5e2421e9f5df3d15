"""Decides what a record holds, and reads it: a plain document, a list of messages, or a prompt with its reply."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from k3train.data.chat.template import Conversation, Message
from k3train.data.prepare.parsing import dialects
from k3train.data.prepare.parsing.conversations import SWITCH_WORDS, conversation_of
from k3train.data.prepare.parsing.masks import check_preference, check_weight, flags_in
from k3train.data.prepare.parsing.messages import lists_messages, messages_in, read_messages
from k3train.data.prepare.parsing.plain import read_segments
from k3train.data.prepare.parsing.questions import Question, build_question
from k3train.data.prepare.parsing.tracking import TrackedObject, as_text, is_empty
from k3train.data.prepare.records import BrokenRecord, LeftOut, ParseOptions, Segment, excerpt, parse_if_text


@dataclass(frozen=True, slots=True)
class Document:
    """A parsed record: the segments of a plain document, or a conversation."""

    content: list[Segment] | Conversation
    unread: Collection[str] = ()  # The record's fields that had no effect on it.


class BrokenConversation(BrokenRecord):
    """A broken record that is clearly meant as a conversation."""


def read_document(value: Any, fields: ParseOptions) -> Document:
    """Reads a record's JSON value as a document.

    A record with a text is plain, whatever else it has, unless the text field lists messages.
    """
    if lists_messages(value):
        value = {fields.text: value}
    if not isinstance(value, dict):
        raise BrokenRecord(f'a record must be an object such as {{"text": "..."}}, not a {type(value).__name__}')
    if len(value) == 1 and fields.text == "text" and isinstance(value.get("text"), str):  # The fast path.
        return Document([value["text"]])
    record = TrackedObject(value, fields.ignored)
    check_weight(record)
    try:
        conversation = _read_conversation(record, fields)
    except BrokenRecord as error:
        raise BrokenConversation(error) from None
    return Document(conversation or read_segments(record, fields), set(record.unread()))


def has_prompt_and_reply(record: TrackedObject, *, may_be_empty: bool = False) -> bool:
    """Returns whether a record has a prompt field and a reply field. Unless they `may_be_empty`, both need a value."""

    def has_any(names: tuple[str, ...]) -> bool:
        return any(map(record.key, names)) if may_be_empty else record.first_filled(*names) is not None

    return has_any(dialects.PROMPT_FIELDS) and has_any(dialects.REPLY_FIELDS)


def _read_conversation(record: TrackedObject, fields: ParseOptions) -> Conversation | None:
    """Returns the record's conversation, or None if it is a plain document."""
    messages = _find_messages(record, fields)
    if messages is None:
        return None
    check_preference(record)
    _apply_listed_masks(messages, record)
    conversation = conversation_of(messages, record, fields)
    if not any(message.trained for message in conversation.messages):
        has_replies = any(message.role == "assistant" for message in conversation.messages)
        reason = "every reply has weight 0" if has_replies else "there is no assistant message"
        raise BrokenRecord(f"nothing to train on: {reason}")
    return conversation


def _find_messages(record: TrackedObject, fields: ParseOptions) -> list[Message] | None:
    """Returns the record's messages from whichever fields hold them, or None if it is a plain document."""
    if fields.text != "text" or not is_empty(record.peek("text")):
        return _messages_in_text_field(record, fields)
    # A list under these names is a plain document's texts or parts.
    if isinstance(record.peek("texts") or record.peek("content"), list):
        return None
    for name in dialects.MESSAGE_FIELDS:
        # Plain corpora also use the name "contents".
        if record.peek(name) is not None and (name != "contents" or messages_in(record, name)):
            return _read_message_list(record, name, fields)
    if record.key("text"):
        return None
    reply = record.first_filled(*dialects.REPLY_FIELDS)
    if reply and (has_prompt_and_reply(record) or messages_in(record, reply)):
        return _read_prompt_and_reply(record, reply, fields)
    if has_prompt_and_reply(record, may_be_empty=True):
        raise LeftOut("have no prompt" if reply else "have no reply")
    if any(record.key(name) and record.peek(name) is None for name in dialects.MESSAGE_FIELDS):
        raise LeftOut("have no messages")
    return None


def _messages_in_text_field(record: TrackedObject, fields: ParseOptions) -> list[Message] | None:
    """Returns the messages in the field that ``--text-field`` names, if it holds any.

    JSON text counts as messages only in a field that is named for messages, or in a CSV file.
    """
    name = fields.text
    body = record.peek(name)
    if name in dialects.MESSAGE_FIELDS and isinstance(body, str) and body.lstrip().startswith("[{"):
        return _read_message_list(record, name, fields)
    has_messages = lists_messages(body) if name == "text" else messages_in(record, name)
    if not has_messages:
        return None
    if name in dialects.REPLY_FIELDS:
        return _read_prompt_and_reply(record, name, fields)
    return _read_message_list(record, name, fields)


def _read_message_list(record: TrackedObject, name: str, fields: ParseOptions) -> list[Message]:
    """Reads the list of messages in a field. If it ends in a question, a reply field of the record completes it."""
    messages = read_messages(record.get(name), record, name, fields)
    reply = record.first_filled(*dialects.REPLY_FIELDS)
    is_reference = reply in dialects.REFERENCE_FIELDS and any(message.role == "assistant" for message in messages)
    if reply and messages[-1].role in ("user", "tool") and not is_reference:
        messages += _read_reply(record, reply, None, fields)
    return messages


def _read_prompt_and_reply(record: TrackedObject, reply: str, fields: ParseOptions) -> list[Message]:
    """Reads a record whose field `reply` has its reply. Replies within the prompt are not trained on."""
    name = record.first_filled(*dialects.PROMPT_FIELDS)
    listed = messages_in(record, reply)
    replies = read_messages(listed, record, reply, fields) if listed else None
    if replies and (name is None or replies[0].role in ("system", "user")):  # The field has the prompt too.
        return replies
    assert name
    given = as_text(record.get(name))
    if listed := messages_in(record, name):
        prompt = read_messages(listed, record, name, fields)
        for message in prompt:
            message.trained = False
        return [*prompt, *_read_reply(record, reply, None, fields)]
    if not isinstance(given, str):
        raise BrokenRecord(f"the field {name!r} must hold text or messages, not {excerpt(given)}")
    question = build_question(given, record)
    asking = Message("user", [question.text], number=1)
    return [*_read_history(record, fields), asking, *_read_reply(record, reply, question, fields)]


def _read_history(record: TrackedObject, fields: ParseOptions) -> list[Message]:
    """Reads the earlier turns of a record in Alpaca's format: pairs of a prompt and a reply."""
    name = record.first_filled(*dialects.HISTORY_FIELDS)
    pairs = parse_if_text(record.get(name), name) if name else None
    if not (name and pairs):
        return []
    if lists_messages(pairs):
        return read_messages(pairs, record, name, fields)
    if not isinstance(pairs, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise BrokenRecord(f"{name} must list pairs of a prompt and a reply, not {excerpt(pairs)}")
    roles = ("user", "assistant")
    turns = [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]
    return read_messages(turns, record, name, fields)


def _read_reply(record: TrackedObject, name: str, question: Question | None, fields: ParseOptions) -> list[Message]:
    """Reads the reply in the field `name`, with the record's thinking. A number may stand for one of the choices."""
    given = as_text(record.get(name))
    if listed := messages_in(record, name):
        return read_messages(listed, record, name, fields)
    # `has_only_text` marks a CSV row, in which a number can only be a string.
    is_number = type(given) in (int, float) or (record.has_only_text and given.isdecimal())
    if question and question.choices and is_number:
        given = _choice_at(given, question)
    if isinstance(given, int | float):
        given = str(given)
    if not isinstance(given, str):
        raise BrokenRecord(f"the field {name!r} must hold one reply, as text or messages, not {excerpt(given)}")
    reply = {"role": "assistant", "content": given}
    for thinking in dialects.RECORD_THINKING_FIELDS:
        thought = record.peek(thinking)
        if isinstance(thought, str) and thought.strip() and thought.lower() not in SWITCH_WORDS:
            reply["reasoning_content"] = record.get(thinking)
            break
    return read_messages([reply], record, name, fields)


def _choice_at(number: float | str, question: Question) -> str:
    """Returns the letter of the choice that a numeric answer means: by its index from 0, or by its value."""
    labels = list(question.choices)
    index = float(number)
    at_index = labels[int(index)] if index.is_integer() and 0 <= index < len(labels) else None
    with_value = next((label for label, text in question.choices.items() if text == f"{index:g}"), None)
    # If the choices are strings and the answer is a JSON number, it can only be an index.
    may_be_value = with_value and (isinstance(number, str) or question.has_numbers)
    if may_be_value and at_index not in (None, with_value):
        raise BrokenRecord(f"the answer {number} could be an index from 0, or the choice {with_value}. Give its letter")
    label = at_index or with_value
    if not label:
        raise BrokenRecord(f"the answer {number} is no index, from 0, of its {len(labels)} choices")
    return label


def _lists_booleans(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, bool) for item in value)


def _apply_listed_masks(messages: list[Message], record: TrackedObject) -> None:
    """Applies a mask that the record has as a list, with an entry for each message or for each reply."""
    for name in filter(record.key, (*dialects.MASK_FIELDS, *dialects.PREFERENCE_FIELDS)):
        if name in dialects.PREFERENCE_FIELDS and not _lists_booleans(record.peek(name)):
            continue  # Anything but a list of booleans is taken for class labels here, and not for a mask.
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
