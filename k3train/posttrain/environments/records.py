"""Reads a file of problems with their answers. docs/environments.md lists the forms."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from k3train.data.chat import template
from k3train.data.prepare.conversations import MESSAGE_FIELDS, lists_messages, read_conversation
from k3train.data.prepare.inputs import Input
from k3train.data.prepare.messages import first, shown
from k3train.data.prepare.readers import RawReader
from k3train.data.prepare.records import BrokenRecord, Fields, field_of
from k3train.errors import InputError, did_you_mean
from k3train.posttrain.environments.calls import Message
from k3train.posttrain.environments.checking import Check, last_boxed, number_of
from k3train.storage import Location, locate

_PROMPTS = (*MESSAGE_FIELDS, "prompt", "question", "problem", "query", "instruction", "input")
_ANSWERS = (
    *("answer", "answers", "final_answer", "expected_answer", "ground_truth", "reward_model.ground_truth"),
    *("target", "label", "solution", "output"),
)
_FIELDS = Fields("text", True, locate("/"))
_SHOWN_FAULTS = 20
# Fields that often hold the working too. Taken whole, that would make every response wrong.
_WORKED, _WORKED_CHARACTERS, _ANSWER_CHARACTERS = ("solution", "output", ""), 200, 2000


def conversation_of(listed: Any, record: dict[str, Any]) -> list[template.Message]:
    messages = read_conversation(listed, record, _FIELDS).messages
    if not all(isinstance(part, str) for message in messages for part in message.content):
        raise BrokenRecord("it has a picture, and rollouts take only text")
    return messages


def _text(message: template.Message) -> str:
    return "".join(map(str, message.content))


def _plain(messages: list[template.Message]) -> list[Message]:
    """In OpenAI's form, whatever form they came in."""
    plain: list[Message] = []
    for message in messages:
        plain.append({"role": message.role, "content": _text(message)})
        if message.role == "tool":
            plain[-1]["tool_call_id"] = f"call_{message.index}"
        elif message.name:
            plain[-1]["name"] = message.name
        if message.reasoning:
            plain[-1]["reasoning_content"] = message.reasoning
        for index, call in enumerate(message.calls, 1):
            arguments = call.arguments if isinstance(call.arguments, str) else json.dumps(call.arguments)
            function = {"name": call.tool, "arguments": arguments}
            plain[-1].setdefault("tool_calls", []).append({"id": f"call_{index}", "function": function})
    return plain


def _find(record: dict[str, Any], names: tuple[str, ...]) -> tuple[str, Any]:
    """A field that is empty gives way to the next."""
    for name in names:
        if (name in record or "." in name) and (value := field_of(record, name)) not in (None, "", []):
            return name, value
    return "", None


def _missing(record: dict[str, Any], what: str, chosen: str | None, usual: tuple[str, ...]) -> BrokenRecord:
    if empty := [name for name in ((chosen,) if chosen else usual) if name in record]:
        return BrokenRecord(f"the field {empty[0]!r} is empty")
    has = f"the record has {', '.join(list(record)[:12]) or 'no fields'}."
    if chosen:
        return BrokenRecord(f"no field {chosen!r}; {has}{did_you_mean(chosen, record)}")
    judged = ", or set options.check=none if only a judge scores it" * (what == "answer")
    return BrokenRecord(f"no {what}; {has} Name its field with options.{what}_field{judged}")


def _input(file: Location) -> Input:
    try:
        if not file.is_file():
            raise InputError(f"{file} is a folder: name a file in it" if file.names() else f"{file}: no such file")
        if re.search(r"\.(csv|tsv|xlsx?)(\.\w+)?$", file.name.lower()):
            raise InputError(f"{file} is a table. Convert it to JSON Lines or Parquet.")
        return Input(file, "parquet" if file.read_range(0, 4) == b"PAR1" else "jsonl", file.size())
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error}") from None


@dataclass(frozen=True)
class Reading:
    check: Check
    chat: bool
    prompt_field: str | None
    answer_field: str | None
    system: str | None
    suffix: str

    def rows(self, path: str) -> Iterator[tuple[Any, ...]]:
        """As `answers.Row`. Bad lines are named together at the end."""
        if self.system and not self.chat:
            raise InputError("options.system needs options.chat=true")
        file, faults, bad, good = locate(path), [], 0, 0
        for record in RawReader(_input(file)):
            try:
                yield self._row(record.parse())
                good += 1
            except BrokenRecord as error:
                bad += 1
                faults += [f"{file}{record.place}: {error}"] * (bad <= _SHOWN_FAULTS if good else bad <= 3)
        if bad:
            rest = [f"and {bad - len(faults)} more"] * (bad > len(faults))
            raise InputError("\n  ".join([f"{bad} of {bad + good} problems cannot be used:", *faults, *rest]))
        if not good:
            raise InputError(f"{file} has no problems")

    def _row(self, record: Any) -> tuple[Any, ...]:
        record = {"messages": record} if lists_messages(record) else record
        if not isinstance(record, dict):
            raise BrokenRecord(f'it must be an object such as {{"prompt": "2+2?", "answer": "4"}}, not {shown(record)}')
        record = {name.strip().lower(): value for name, value in record.items()} | record
        prompt, last_reply = self._prompt(record)
        answers = [] if self.check == "none" else self._answers(record, last_reply)
        name, length = _cell(first(record, "id", "unique_id", "uuid")), _cell(record.get("reference_length"))
        return prompt, answers, None if name is None else str(name), None if length is None else _length(length)

    def _prompt(self, record: dict[str, Any]) -> tuple[str | list[Message], str | None]:
        """And the text of a last message that is the assistant's."""
        name, given = _find(record, (self.prompt_field,) if self.prompt_field else _PROMPTS)
        if given is None:
            raise _missing(record, "prompt", self.prompt_field, _PROMPTS)
        if first(record, "image", "images", "video", "videos"):
            raise BrokenRecord("it has a picture, and rollouts take only text")
        system, reply = self.system or record.get("system"), None
        if isinstance(given, str) and name not in MESSAGE_FIELDS:
            if not given.strip():
                raise BrokenRecord(f"the field {name!r} is empty")
            if name == "instruction" and isinstance(more := record.get("input"), str) and more:  # Alpaca's form.
                given += f"\n\n{more}"
            if not self.chat:
                return given + self.suffix, None
            messages = [{"role": "user", "content": given}]
        elif not isinstance(given, str | list):
            raise BrokenRecord(f"the field {name!r} must hold text or messages, not {shown(given)}")
        elif not self.chat:
            raise BrokenRecord(f"the field {name!r} holds messages, and options.chat=false needs text")
        else:
            messages = _plain(conversation_of(given, {}))
            if messages and messages[-1]["role"] == "assistant":
                reply = messages.pop()["content"]
        if not (asking := [message for message in messages if message["role"] == "user"]):
            raise BrokenRecord("there is no user message")
        asking[-1]["content"] += self.suffix
        if isinstance(system, str) and system and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        return messages, reply

    def _answers(self, record: dict[str, Any], last_reply: str | None) -> list[str]:
        name, given = _find(record, (self.answer_field,) if self.answer_field else _ANSWERS)
        if given is None and (self.answer_field or not (given := last_reply)):
            raise _missing(record, "answer", self.answer_field, _ANSWERS)
        return [self._answer(one, name) for one in (given if isinstance(given, list) else [given])]

    def _answer(self, given: Any, name: str) -> str:
        if not isinstance(given, str | int | float) or (isinstance(given, float) and not math.isfinite(given)):
            raise BrokenRecord(f"an answer must be text or a number, not {shown(given)} (in {name!r})")
        text = given if isinstance(given, str) else json.dumps(given)
        # A worked solution: GSM8K's ends with "#### 12", and MATH's has a box.
        _, mark, final = f"\n{text.strip()}".rpartition("####")
        text = (final if mark and "\n" not in final else last_boxed(text) or text).strip()
        if not text:
            raise BrokenRecord("an answer is empty")
        if len(text) > (_WORKED_CHARACTERS if name in _WORKED and not self.answer_field else _ANSWER_CHARACTERS):
            raise BrokenRecord(
                f"the answer has {len(text)} characters. Mark its result with #### or \\boxed{{}}, or name a field "
                "that has only the result with options.answer_field"
            )
        if self.check == "number" and number_of(text) is None:
            raise BrokenRecord(f"the answer {shown(text)} is not a number, which options.check=number needs")
        return text


def _cell(value: Any) -> Any:
    """A table with a gap in a column of whole numbers writes NaN there, and floats in the rest."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return None if value == "" or value != value else value


def _length(given: Any) -> float:
    try:
        if not isinstance(given, bool) and 0 < (length := float(given)) < 2**63:
            return length
    except (TypeError, ValueError, OverflowError):
        pass
    raise BrokenRecord(f"reference_length must be a number of tokens above 0, not {shown(given)}")
