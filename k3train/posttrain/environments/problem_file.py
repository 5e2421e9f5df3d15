"""Reads a file of problems and their answers. docs/environments.md lists the formats and the field names."""

from __future__ import annotations

import base64
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from k3train.data.chat import template
from k3train.data.prepare.files.inputs import Input, named_input, saved_dataset
from k3train.data.prepare.files.readers import read_records
from k3train.data.prepare.files.reading import FileReading
from k3train.data.prepare.parsing import dialects
from k3train.data.prepare.parsing.conversations import conversation_of
from k3train.data.prepare.parsing.media import EMBEDDED, media_path
from k3train.data.prepare.parsing.messages import lists_messages, messages_in, read_messages
from k3train.data.prepare.parsing.questions import Question, build_question
from k3train.data.prepare.parsing.tracking import TrackedObject, as_text
from k3train.data.prepare.records import BrokenRecord, Media, ParseOptions, Record, Untrained, excerpt, parse_if_text
from k3train.errors import InputError, did_you_mean
from k3train.posttrain.environments.answer_matching import Check, is_number, result_of
from k3train.posttrain.environments.choices import Notation, accepted_for, readings, several_labels
from k3train.posttrain.environments.extraction import marked_answer
from k3train.posttrain.environments.problem_cache import ProblemRow
from k3train.posttrain.environments.protocol import Message
from k3train.storage import StoragePath, locate

# The fields in which a prompt and an answer are looked for, in order of preference.
_PROMPT_FIELDS = (*dialects.MESSAGE_FIELDS, *dialects.PROMPT_FIELDS, "content")
_ANSWER_FIELDS = (
    *("answer", "answers", "final_answer", "expected_answer", "ground_truth", "reward_model.ground_truth"),
    *("correct_answer", "answer_key", "answer_idx", "answer_index"),
    *("target", "label", "solution", "output", "completion", "response", "correct"),
)
# The answer fields that hold the index of a choice, counted from 0.
_INDEX_FIELDS = ("answer_idx", "answer_index")
_SHOWN_FAULTS = 20  # Bad records that an error lists. It lists only 3 while no record has been good.
_MOST_UNREAD = 200  # Names of unused fields are collected until there are this many.
# Fields that often hold a whole worked solution, which no response would equal. "" stands for a last assistant message.
_SOLUTION_FIELDS = ("solution", "output", "completion", "response", "")
# The longest unmarked answer that is accepted from such a field, and from any other.
_MAX_SOLUTION_CHARACTERS = 200
_MAX_ANSWER_CHARACTERS = 2000
_MEDIA_FIELDS = (*dialects.IMAGE_FIELDS, *dialects.VIDEO_FIELDS)


def prompt_messages(listed: Any, record: TrackedObject, name: str, folder: StoragePath) -> list[Message]:
    """Converts the messages in a record's field `name` to OpenAI's format, with the record's images in their places.

    A message's content is text, or with images a list of parts. Their relative paths start at `folder`.
    """
    fields = ParseOptions("text", True, folder)
    media = TrackedObject({key: record.get(key) for key in _MEDIA_FIELDS if record.first_filled(key)})
    messages = conversation_of(read_messages(listed, record, name, fields), media, fields).messages
    return [_in_openai_form(message, folder) for message in messages]


def _image_part(media: Media, folder: StoragePath) -> dict[str, Any]:
    """Returns an image as a part of a message, with its whole path or its bytes. It opens no file."""
    if media.is_video:
        raise BrokenRecord("it has a video, and rollouts take only text and images")
    (frame,) = media.frames
    if frame.name == EMBEDDED:
        url = f"data:application/octet-stream;base64,{base64.b64encode(frame.read()).decode()}"
    else:
        url = str(media_path(frame.name, folder))
    return {"type": "image_url", "image_url": {"url": url}}


def _content(message: template.Message, folder: StoragePath) -> str | list[dict[str, Any]]:
    pieces = [part.content if isinstance(part, Untrained) else part for part in message.content]
    if not any(isinstance(piece, Media) for piece in pieces):
        return "".join(map(str, pieces))
    if message.role == "assistant":
        raise BrokenRecord("an assistant's message has an image")
    return [
        _image_part(piece, folder) if isinstance(piece, Media) else {"type": "text", "text": str(piece)}
        for piece in pieces
        if isinstance(piece, Media) or len(piece)
    ]


def _last_text(message: Message) -> tuple[dict[str, Any], str]:
    """Returns the object and the key that hold a message's last text. A message of images alone gets an empty one."""
    parts = message["content"]
    if isinstance(parts, str):
        return message, "content"
    if not any(part["type"] == "text" for part in parts):
        parts.append({"type": "text", "text": ""})
    return next(part for part in reversed(parts) if part["type"] == "text"), "text"


def _in_openai_form(message: template.Message, folder: StoragePath) -> Message:
    plain: Message = {"role": message.role, "content": _content(message, folder)}
    if message.role == "tool":
        plain["tool_call_id"] = f"call_{message.index}"
    if message.name:
        plain["name"] = message.name
    if message.reasoning:
        plain["reasoning_content"] = message.reasoning
    if message.tools:
        plain["tools"] = message.tools
    for index, call in enumerate(message.calls, 1):
        arguments = call.arguments if isinstance(call.arguments, str) else json.dumps(call.arguments)
        function = {"name": call.tool, "arguments": arguments}
        plain.setdefault("tool_calls", []).append({"id": f"call_{index}", "function": function})
    return plain


def _missing_field_error(record: TrackedObject, what: str, chosen: str | None, usual: tuple[str, ...]) -> BrokenRecord:
    """Returns the error for a record without a prompt or an answer, whichever `what` names.

    `chosen` is the field that the options name, if any, and `usual` are the fields that are tried otherwise.
    """
    if empty := [name for name in ((chosen,) if chosen else usual) if record.key(name)]:
        return BrokenRecord(f"the field {empty[0]!r} is empty")
    has = f"the record has {', '.join(list(record.values)[:12]) or 'no fields'}."
    if chosen:
        return BrokenRecord(f"no field {chosen!r}; {has}{did_you_mean(chosen, record.values)}")
    judged = ", or set options.check=none if only a judge scores it" if what == "answer" else ""
    return BrokenRecord(f"no {what}; {has} Name its field with options.{what}_field{judged}")


def _inputs(place: StoragePath) -> list[Input]:
    """Returns the files to read: `place` itself, or the parts of a ``save_to_disk`` folder."""
    try:
        if not place.is_file():
            if saved := saved_dataset(place):
                return saved
            raise InputError(f"{place} is a folder: name a file in it" if place.names() else f"{place}: no such file")
        file = named_input(place, "jsonl")
    except OSError as error:
        raise InputError(f"{place} cannot be read: {error}") from None
    if file.kind in ("tar", "megatron"):
        raise InputError(f"{place} is no file of problems. Those are JSON, CSV, TSV, Parquet or Arrow.")
    return [Input(place, "jsonl", file.size) if file.kind == "text" else file]


@dataclass(frozen=True)
class _Prompt:
    content: str | list[Message]
    choices: dict[str, str]  # From label to text. Empty unless the question is multiple choice.
    last_reply: str | None = None  # The text of a last message that was the assistant's.


@dataclass
class ProblemFile:
    """Parses a file of problems under the options of the ``answers`` environment.

    As `rows` runs, `unread` collects the names of the fields that had no effect.
    """

    path: str
    check: Check = "auto"
    chat: bool = True
    prompt_field: str | None = None
    answer_field: str | None = None
    system: str | None = None
    suffix: str = ""
    ignored: tuple[str, ...] = ()
    unread: set[str] = field(default_factory=set)

    def rows(self) -> Iterator[ProblemRow]:
        """Yields the problems. Bad records are reported together at the end, in one `InputError`."""
        if self.system and not self.chat:
            raise InputError("options.system needs options.chat=true")
        faults = []
        bad = 0
        good = 0
        for file, record in self._records():
            try:
                yield self._row(self._tracked(record))
                good += 1
            except BrokenRecord as error:
                bad += 1
                if bad <= (_SHOWN_FAULTS if good else 3):
                    reason = str(error).replace("--ignore-field ", "options.ignore_fields=")
                    faults.append(f"{file}{record.place}: {reason}")
        if bad:
            rest = [f"and {bad - len(faults)} more"] if bad > len(faults) else []
            raise InputError("\n  ".join([f"{bad} of {bad + good} problems cannot be used:", *faults, *rest]))
        if not good:
            raise InputError(f"{locate(self.path)} has no problems")

    def _records(self) -> Iterator[tuple[StoragePath, Record]]:
        for file in _inputs(locate(self.path)):
            reading = FileReading(file, self._prompt_fields, fix="Correct it, or remove it.")
            yield from ((file.location, record) for record in read_records(reading))

    @cached_property
    def _folder(self) -> StoragePath:
        """Where the relative paths of images start."""
        return locate(self.path).parent

    @property
    def _prompt_fields(self) -> tuple[str, ...]:
        return (self.prompt_field,) if self.prompt_field else _PROMPT_FIELDS

    def _tracked(self, record: Record) -> TrackedObject:
        """Parses a record into an object that notes which of its fields are read."""
        value = record.parse()
        value = {"messages": value} if lists_messages(value) else value
        if not isinstance(value, dict):
            raise BrokenRecord(
                f'it must be an object such as {{"prompt": "2+2?", "answer": "4"}}, not {excerpt(value)}'
            )
        return TrackedObject(value, self.ignored)

    def _row(self, record: TrackedObject) -> ProblemRow:
        prompt = self._prompt(record)
        answers = [] if self.check == "none" else self._answers(record, prompt)
        name = _int_if_whole(record.filled("id", "unique_id", "uuid"))
        length = record.filled("reference_length")
        if len(self.unread) < _MOST_UNREAD:
            self.unread.update(record.unread())
        return ProblemRow(
            prompt.content,
            answers,
            name=None if name is None else str(name),
            reference_length=None if length is None else _reference_length(length),
        )

    def _prompt(self, record: TrackedObject) -> _Prompt:
        """Builds a record's prompt, with its context, choices, suffix and system message."""
        name = record.first_filled(*self._prompt_fields)
        if name is None:
            raise _missing_field_error(record, "prompt", self.prompt_field, _PROMPT_FIELDS)
        has_media = record.first_filled(*_MEDIA_FIELDS) is not None
        if has_media and not self.chat:
            raise BrokenRecord("it has an image or a video, and options.chat=false takes only text")
        given = as_text(record.get(name))
        reply = None
        if isinstance(given, str) and name not in dialects.MESSAGE_FIELDS and not messages_in(record, name):
            if not given.strip():
                raise BrokenRecord(f"the field {name!r} is empty")
            if not self.chat:
                question = self._question(given, record)
                return _Prompt(question.text + self.suffix, question.choices)
            messages: list[Message] = [{"role": "user", "content": given}]
            if has_media:
                messages = prompt_messages(messages, record, name, self._folder)
        elif not isinstance(given, str | list | dict):
            raise BrokenRecord(f"the field {name!r} must hold text or messages, not {excerpt(given)}")
        elif not self.chat:
            raise BrokenRecord(f"the field {name!r} holds messages, and options.chat=false needs text")
        else:
            messages = prompt_messages(given, record, name, self._folder)
            if messages[-1]["role"] == "assistant":
                reply = messages.pop()["content"]
        user_messages = [message for message in messages if message["role"] == "user"]
        if not user_messages:
            raise BrokenRecord("there is no user message")
        holder, key = _last_text(user_messages[-1])
        question = self._question(holder[key], record)
        holder[key] = question.text + self.suffix
        if messages[0]["role"] != "system":
            field = record.first_filled(*dialects.SYSTEM_FIELDS)
            if self.system or field:
                system = {"role": "system", "content": self.system or record.get(field or "")}
                messages[:0] = prompt_messages([system], TrackedObject({}), "system", self._folder)
        return _Prompt(messages, question.choices, reply)

    def _question(self, text: str, record: TrackedObject) -> Question:
        """Adds the record's context and choices to a question. The answer's field is never among them."""
        return build_question(text, record, self.answer_field)

    def _given_answers(self, record: TrackedObject, prompt: _Prompt) -> tuple[str, list[Any]]:
        """Returns the name of the answer's field and the values in it. The name is "" for a last assistant message."""
        name = record.first_filled(*((self.answer_field,) if self.answer_field else _ANSWER_FIELDS))
        # Beside a final assistant message, a boolean such as `correct` says whether that message is right.
        is_verdict = prompt.last_reply and not self.answer_field and name and isinstance(record.peek(name), bool)
        if is_verdict and name and not record.get(name):
            raise BrokenRecord(f"its last message would be the answer, but {name} is false")
        if name is None or is_verdict:
            if self.answer_field or not prompt.last_reply:
                raise _missing_field_error(record, "answer", self.answer_field, _ANSWER_FIELDS)
            return "", [prompt.last_reply]
        inner = record.inner(name)  # SQuAD has {"answers": {"text": [...]}}.
        given = inner.get("text") if inner and inner.first_filled("text") else as_text(record.get(name))
        if name == "answers" and isinstance(given, str) and given.startswith(('["', "['")):
            given = parse_if_text(given, name)
        if not isinstance(given, list):
            return name, [given]
        # A list of flags, one for each choice.
        if len(given) == len(prompt.choices) and all(isinstance(flag, int) and flag in (0, 1) for flag in given):
            return name, [label for label, is_right in zip(prompt.choices, given, strict=True) if is_right]
        return name, given

    def _answers(self, record: TrackedObject, prompt: _Prompt) -> list[str]:
        """Returns a record's accepted answers. A choice is accepted by its label, and usually by its text too."""
        name, listed = self._given_answers(record, prompt)
        answers = [self._answer(given, name) for given in listed]
        if prompt.choices and name in _INDEX_FIELDS:
            answers = [readings(answer, prompt.choices).get(Notation.INDEX_FROM_0, answer) for answer in answers]
        if prompt.choices:
            answers = [accepted for answer in answers for accepted in self._accepted_choices(answer, prompt.choices)]
        wrong = [answer for answer in answers if not is_number(answer)] if self.check == "number" else []
        # A choice is also accepted by its label, so with choices it is enough that one accepted answer is a number.
        if wrong and (not prompt.choices or wrong == answers):
            raise BrokenRecord(f"the answer {excerpt(wrong[0])} is not a number, which options.check=number needs")
        return answers

    def _answer(self, given: Any, name: str) -> str:
        """Returns one value of the field `name` as text. Of a worked solution, only the marked result is kept."""
        if not isinstance(given, str | int | float) or (isinstance(given, float) and not math.isfinite(given)):
            raise BrokenRecord(f"an answer must be text or a number, not {excerpt(given)} (in {name!r})")
        text = result_of(_int_if_whole(given))
        if not text:
            raise BrokenRecord("an answer is empty")
        longest = (
            _MAX_SOLUTION_CHARACTERS if name in _SOLUTION_FIELDS and not self.answer_field else _MAX_ANSWER_CHARACTERS
        )
        if len(text) > longest and not marked_answer(str(given)):
            raise BrokenRecord(
                f"the answer has {len(text)} characters. Mark its result with #### or \\boxed{{}}, or name a field "
                "that has only the result with options.answer_field"
            )
        return text

    def _accepted_choices(self, answer: str, choices: dict[str, str]) -> list[str]:
        return several_labels(answer, choices) or accepted_for(self._chosen(answer, choices), choices)

    def _chosen(self, answer: str, choices: dict[str, str]) -> str:
        """Returns the label of the choice that an answer means.

        If notations disagree, as an index from 0 and one from 1 do, the one that fits most of the file decides.
        """
        found = readings(answer, choices)
        if not found:
            raise BrokenRecord(f"the answer {excerpt(answer)} is none of its choices, by label, text or index")
        if len(set(found.values())) == 1:
            return next(iter(found.values()))
        fitting = [notation for notation in Notation if notation in found]
        return found[min(fitting, key=lambda notation: self._misfits[notation])]

    @cached_property
    def _misfits(self) -> dict[Notation, int]:
        """Counts, for each notation, the file's answers that it cannot read. This reads the file a second time."""
        misfits = dict.fromkeys(Notation, 0)
        for _, record in self._records():
            try:
                tracked = self._tracked(record)
                prompt = self._prompt(tracked)
                name, listed = self._given_answers(tracked, prompt)
                answers = [self._answer(given, name) for given in listed] if prompt.choices else []
            except BrokenRecord:
                continue
            for answer in answers:
                for notation in misfits.keys() - readings(answer, prompt.choices).keys():
                    misfits[notation] += 1
        return misfits


def _int_if_whole(value: Any) -> Any:
    """Turns 3.0 into 3. A table stores a column of integers as floats if a value is missing."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _reference_length(given: Any) -> float:
    try:
        length = float(given)
        if not isinstance(given, bool) and 0 < length < 2**63:
            return length
    except (TypeError, ValueError, OverflowError):
        pass
    raise BrokenRecord(f"reference_length must be a number of tokens above 0, not {excerpt(given)}")
