"""Problems with one turn, whose response is compared with the accepted answers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from k3train.posttrain.environments.answer_matching import CHECKS, Check
from k3train.posttrain.environments.dispatch import id_of
from k3train.posttrain.environments.interface import Environment, Problem
from k3train.posttrain.environments.problem_cache import ProblemCache
from k3train.posttrain.environments.protocol import Message


class ProblemRow(NamedTuple):
    prompt: str | list[Message]
    answers: list[str]
    name: str | None = None
    reference_length: float | None = None


class AnswerEnvironment(Environment):
    def __init__(self, rows: Sequence[Any] | ProblemCache, check: Callable[[str, Sequence[str]], bool]) -> None:
        self._rows = rows
        self._check = check

    def __len__(self) -> int:
        return len(self._rows)

    def start(self, index: int) -> Problem:
        row = ProblemRow(*self._rows[range(len(self))[index]])
        self.state = {"answers": row.answers, "right": False}
        # Many files number their problems from 0, so a name alone would not tell them apart.
        name = None if row.name is None else f"{row.name}-{id_of(row.prompt)}"
        return Problem(row.prompt, max_turns=1, reference_length=row.reference_length, id=name)

    def step(self, reply: Message) -> None:
        self.state["right"] = self._check(reply.get("content") or "", self.state["answers"])

    def verify(self) -> float:
        return float(self.state["right"])


class Answers(AnswerEnvironment):
    """The problems of a file. `unread_fields` are those of its records that had no effect."""

    def __init__(
        self,
        path: str,
        check: Check = "auto",
        chat: bool = True,
        prompt_field: str | None = None,
        answer_field: str | None = None,
        system: str | None = None,
        suffix: str = "",
        ignore_fields: tuple[str, ...] = (),
        _store: int | None = None,
    ) -> None:
        def rows() -> Iterator[Any]:
            """The problems, and then the unread fields."""
            # It is slow to import, and only one worker needs it.
            from k3train.posttrain.environments.problem_file import ProblemFile

            file = ProblemFile(path, check, chat, prompt_field, answer_field, system, suffix, tuple(ignore_fields))
            yield from file.rows()
            yield sorted(file.unread)

        super().__init__(ProblemCache(rows, _store), CHECKS[check])
        self.unread_fields: list[str] = self._rows[-1]

    def __len__(self) -> int:
        return len(self._rows) - 1
