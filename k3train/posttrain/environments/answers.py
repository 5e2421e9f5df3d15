"""The ``answers`` environment: single-turn problems whose response is compared with the accepted answers."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from k3train.posttrain.environments.answer_matching import CHECKS, Check
from k3train.posttrain.environments.dispatch import id_of
from k3train.posttrain.environments.interface import Environment, Problem
from k3train.posttrain.environments.problem_cache import ProblemCache, ProblemRow, ProblemSource
from k3train.posttrain.environments.protocol import Message


class AnswerEnvironment(Environment):
    """Poses `rows`, and scores 1 if ``check(response, answers)`` is true and 0 otherwise."""

    def __init__(self, rows: Sequence[ProblemRow] | ProblemCache, check: Callable[[str, Sequence[str]], bool]) -> None:
        self._rows = rows
        self._check = check

    def __len__(self) -> int:
        return len(self._rows)

    def start(self, index: int) -> Problem:
        row = self._rows[index]
        self.state = {"answers": row.answers, "right": False}
        # Many files number their problems from 0, so a name alone would not tell them apart.
        name = None if row.name is None else f"{row.name}-{id_of(row.prompt)}"
        return Problem(row.prompt, max_turns=1, reference_length=row.reference_length, id=name)

    def step(self, reply: Message) -> None:
        self.state["right"] = self._check(reply.get("content") or "", self.state["answers"])

    def verify(self) -> float:
        return float(self.state["right"])


class Answers(AnswerEnvironment):
    """An `AnswerEnvironment` over a file of problems. docs/environments.md explains the options.

    `unread_fields` names the fields of its records that had no effect. `_store` is not for users: it is the
    descriptor of the `ProblemCache` file that a rank's environment workers share.
    """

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
        def open_file() -> ProblemSource:
            # It is slow to import, and only the worker that fills the cache needs it.
            from k3train.posttrain.environments.problem_file import ProblemFile

            return ProblemFile(path, check, chat, prompt_field, answer_field, system, suffix, tuple(ignore_fields))

        cache = ProblemCache(open_file, _store)
        super().__init__(cache, CHECKS[check])
        self.unread_fields = cache.unread_fields
        self.first_with_image = cache.first_with_image
