"""check_answer on public problems' own answers, and on changed ones: PROBLEMS=gsm8k.jsonl:math500.jsonl"""

from __future__ import annotations

import json
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.measure import report
from k3train import check_answer
from k3train.posttrain.environments.answer_matching import result_of

# Each makes a reply of a final answer.
_FORMS: dict[str, Callable[[str], str]] = {
    "alone": lambda answer: answer,
    "boxed, before a check": lambda answer: f"So $\\boxed{{{answer}}}$. Check: 987 - 654 = 333.",
    "after ####, before a check": lambda answer: f"#### {answer}\nCheck: 987 - 654 = 333.",
    "stated": lambda answer: f"We take 987 first. The answer is ${answer}$.",
    "last in prose": lambda answer: f"We take 987 first, which leads to ${answer}$.",
}


def changed(answer: str) -> Iterator[str]:
    """Answers that must fail: with another first digit, with another last digit, and with the other sign."""
    bare = re.sub(r"\^\{?\d\}?$", "", answer) if "\\text" in answer or "\\mbox" in answer else answer
    digits = [match.start() for match in re.finditer(r"\d", bare)]
    for at in dict.fromkeys(digits[:1] + digits[-1:]):
        yield f"{answer[:at]}{int(answer[at]) % 9 + 1}{answer[at + 1 :]}"
    if re.fullmatch(r"-?[1-9][\d,.]*", answer):
        yield answer[1:] if answer.startswith("-") else f"-{answer}"


def measure(file: Path) -> None:
    records = [json.loads(line) for line in file.read_text().splitlines()]
    solutions = [record.get("solution") or record["answer"] for record in records]
    answers = [result_of(solution) for solution in solutions]
    began = time.perf_counter()
    count = 0

    def tally(label: str, pairs: list[tuple[str, str]], *, expected: bool) -> None:
        nonlocal count
        count += len(pairs)
        misses = [pair for pair in pairs if check_answer(*pair) != expected]
        report(f"{file.name}: {label}", f"{len(pairs) - len(misses)} of {len(pairs)}")
        for reply, answer in misses[: int(os.environ.get("MISSES", 0))]:
            print(f"      {reply[-100:]!r} for {answer[-60:]!r}")

    tally("its solutions pass", list(zip(solutions, answers, strict=True)), expected=True)
    prose = [solution.rpartition("####")[0] for solution in solutions]
    if all(prose):
        tally("they pass without their last line", list(zip(prose, answers, strict=True)), expected=True)
    wrong = [(other, answer) for answer in answers for other in changed(answer)]
    for name, form in _FORMS.items():
        tally(f"its answers pass {name}", [(form(answer), answer) for answer in answers], expected=True)
        tally(f"changed ones fail {name}", [(form(other), answer) for other, answer in wrong], expected=False)
    report(f"{file.name}: a check", f"{(time.perf_counter() - began) / count * 1e3:.2f} ms")


def main(folder: Path) -> None:
    files = [Path(name) for name in os.environ.get("PROBLEMS", "").split(":") if name]
    if not files:
        report("no PROBLEMS", "name JSON Lines files whose solution or answer is marked with #### or a box")
    for file in files:
        measure(file)
