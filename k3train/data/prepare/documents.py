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
    body = record.peek(fields.text)
    if fields.text != "text" or not is_empty(body):
        is_listed = lists_messages(body) if fields.text == "text" else messages_in(body) is not None
        is_listed = is_listed or (fields.text in dialects.MESSAGE_FIELDS and str(body).lstrip().startswith("[{"))
        if is_listed and fields.text in dialects.REPLY_FIELDS:
            return _prompt_and_reply(record, fields.text, fields)
        return _listed(record, fields.text, fields) if is_listed else None
    if isinstance(record.peek("texts") or record.peek("content"), list):
        return None
    for name in dialects.MESSAGE_FIELDS:
        value = record.peek(name)
        # Plain corpora also use the name "contents".
        if value is not None and (name != "contents" or messages_in(value)):
            return _listed(record, name, fields)
    reply = record.first_filled(*dialects.REPLY_FIELDS)
    if reply and (record.first_filled(*dialects.PROMPT_FIELDS) or messages_in(record.peek(reply))):
        return _prompt_and_reply(record, reply, fields)
    if any(map(record.key, dialects.PROMPT_FIELDS)) and any(map(record.key, dialects.REPLY_FIELDS)):
        raise LeftOut("have no prompt" if reply else "have no reply")
    return None


def _listed(record: TrackedObject, name: str, fields: Fields) -> list[Message]:
    """A list of messages. If it ends in a question, the record may have the reply in a field of its own."""
    messages = read_messages(record.get(name), record, name, fields)
    reply = record.first_filled(*dialects.REPLY_FIELDS)
    if reply and messages[-1].role in ("user", "tool"):
        messages += _reply(record, reply, None, fields)
    return messages


def _prompt_and_reply(record: TrackedObject, reply: str, fields: Fields) -> list[Message]:
    """The messages of a record with a field for its reply. Replies within the prompt are not trained on."""
    name = record.first_filled(*dialects.PROMPT_FIELDS)
    listed = messages_in(record.peek(reply))
    if listed:
        messages = read_messages(listed, record, reply, fields)
        if name is None or messages[0].role in ("system", "user"):  # It begins with the prompt.
            return messages
    assert name
    given = as_text(record.get(name))
    if listed_prompt := messages_in(given):
        prompt = read_messages(listed_prompt, record, name, fields)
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
    if listed := messages_in(pairs):
        return read_messages(listed, record, name, fields)
    if not isinstance(pairs, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise BrokenRecord(f"{name} must list pairs of a prompt and a reply, not {shown(pairs)}")
    roles = ("user", "assistant")
    turns = [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]
    return read_messages(turns, record, name, fields)


def _reply(record: TrackedObject, name: str, question: Question | None, fields: Fields) -> list[Message]:
    given = as_text(record.get(name))
    if listed := messages_in(given):
        return read_messages(listed, record, name, fields)
    choices = question.choices if question else {}
    if choices and type(given) is int:
        given = _choice_at(given, choices)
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


def _choice_at(index: int, choices: dict[str, str]) -> str:
    if not 0 <= index < len(choices):
        raise BrokenRecord(f"the answer {index} is no index, from 0, of its {len(choices)} choices")
    return list(choices)[index]


def _apply_listed_masks(messages: list[Message], record: TrackedObject) -> None:
    """Obeys a mask beside the messages, which has an entry for each message or for each reply."""
    for name in filter(record.key, dialects.MASK_FIELDS):
        flags = flags_in(record, name)
        if flags is None:
            continue
        replies = [message for message in messages if message.role not in ("system", "user", "tool")]
        masked = next((group for group in (messages, replies) if len(group) == len(flags)), None)
        if masked is None:
            raise BrokenRecord(
                f"{name} has {len(flags)} entries for {len(messages)} messages, of which {len(replies)} are replies"
            )
        for message, flag in zip(masked, flags, strict=True):
            message.trained = message.trained and flag
