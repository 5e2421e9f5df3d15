"""The options of ``k3 eval`` that score a model on benchmarks.

Run as a module, it is the Slurm job of ``k3 eval --slurm``, and reads its request from standard input.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import typer

from k3train.cli.common import inform, print_json, print_table, say, shell_path, warn
from k3train.errors import InputError, K3Error

Tasks = Annotated[list[str] | None, typer.Option(help="Tasks of lm-evaluation-harness, such as hellaswag,mmlu.")]
IncludePath = Annotated[str | None, typer.Option(metavar="DIR", help="A folder of your own task files.")]
NumFewshot = Annotated[int | None, typer.Option(min=0, help="Examples in each prompt. By default, the task's own.")]
Limit = Annotated[int | None, typer.Option(min=1, help="Score only this many documents of each task.")]
MaxLength = Annotated[int | None, typer.Option(min=1, help="The window in tokens. By default, the model's longest.")]
ApplyChatTemplate = Annotated[bool, typer.Option("--apply-chat-template", help="Prompt in the model's chat format.")]
ConfirmRunUnsafeCode = Annotated[
    bool, typer.Option("--confirm-run-unsafe-code", help="Allow tasks that run the model's code, in no sandbox.")
]
Samples = Annotated[str | None, typer.Option(metavar="FILE", help="Write each document's prompts and answers there.")]
Record = Annotated[bool, typer.Option("--record", help="Store the scores in the run directory and in MLflow.")]
Slurm = Annotated[bool, typer.Option("--slurm", help="Submit --tasks as a job, which records a run's scores.")]
SideJob = Annotated[bool, typer.Option("--side-job", help="Start the run's own side job, as at a milestone.")]


def evaluate_tasks(
    source: str,
    step: int | None,
    overrides: Sequence[str],
    settings: Mapping[str, Any],
    *,
    samples: str | None,
    record: bool,
    slurm: bool,
    side_job: bool,
    has_loss_options: bool,
    as_json: bool,
) -> bool:
    """Carries out ``k3 eval`` if it asks for benchmarks, and returns whether it did.

    `settings` are the options that stand for keys of the ``benchmarks`` section.
    """
    given = {key: value for key, value in settings.items() if value is not None and value is not False}
    options = [*given, *(key for key, value in {"samples": samples, "record": record, "slurm": slurm}.items() if value)]
    flags = [f"--{name.replace('_', '-')}" for name in options]
    if not (side_job or "tasks" in given or any(word.startswith("benchmarks.") for word in overrides)):
        if flags:
            raise InputError(f"{flags[0]} needs --tasks")
        return False
    if has_loss_options:
        raise InputError("a dataset and --sequences are for the loss, and cannot go with benchmarks. Try --limit.")

    from k3train.config.serialize import escape
    from k3train.workflows.benchmarks.command import Benchmarking, Request, request_side_job

    if side_job:
        if flags or overrides:
            raise InputError("--side-job takes all its settings from the run, and goes only with --step")
        _print_side_job(request_side_job(source, step), as_json)
        return True
    own = [f"benchmarks.{key}={json.dumps(escape(value), ensure_ascii=False)}" for key, value in given.items()]
    benchmarking = Benchmarking(Request(source, step, [*own, *overrides], samples, record, slurm), warn)
    if slurm:
        _print_job(benchmarking.submit(), as_json)
    elif result := benchmarking.run():
        _print_scores(result, as_json)
    return True


def _print_scores(result: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(result)
        return
    rows = [["TASK", "METRIC", "VALUE", "STDERR", "SHOTS", "DOCUMENTS"]]
    for score in sorted(result["scores"], key=lambda score: score["is_subtask"]):
        value = "not finite" if score["value"] is None else f"{score['value']:.4f}"
        stderr = "" if score["stderr"] is None else f"{score['stderr']:.4f}"
        counts = ("" if score[key] is None else f"{score[key]:,}" for key in ("num_fewshot", "documents"))
        rows.append([("- " if score["is_subtask"] else "") + score["task"], score["metric"], value, stderr, *counts])
    if result["step"] is not None:
        say(f"step {result['step']}")
    print_table(rows, right=(2, 3, 4, 5))


def _print_job(job: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(job)
        return
    stored = ", the run directory and MLflow" if job["recorded"] else ""
    say(f"Submitted job {job['job_id']}. The scores will be in {shell_path(job['log'])}{stored}")


def _print_side_job(job: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(job)
    elif job["job"]:
        say(f"{job['job']} scores step {job['step']}. Its log is {shell_path(job['log'])}")
    else:
        say(f"step {job['step']} is held, and is scored in its turn")


def _run_submitted_job() -> int:
    """Scores what standard input asks for, and prints the scores as a table and as one line of JSON."""
    from k3train.config.secrets import redact
    from k3train.workflows.benchmarks.command import Benchmarking, Request

    try:
        result = Benchmarking(Request(**json.load(sys.stdin)), warn).run()
    except K3Error as error:
        inform(f"error: {redact(str(error))}")
        return error.exit_code
    assert result is not None
    _print_scores(result, as_json=False)
    print(json.dumps(result))
    return 0


if __name__ == "__main__":
    sys.exit(_run_submitted_job())
