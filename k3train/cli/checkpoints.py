"""Commands on checkpoints."""

from __future__ import annotations

import enum
import math
import time
from typing import Annotated, Any

import typer

from k3train.cli.common import Json, RunPath, Step, byte_progress, group, print_json, print_rows, say
from k3train.errors import EXIT_FAILED, InputError

app = group("List, verify and export checkpoints.")


class Format(enum.StrEnum):
    plain = "plain"
    mxfp4 = "mxfp4"


@app.command("list")
def list_(run: RunPath, json: Json = False) -> None:
    """List a run's committed checkpoints, oldest first."""
    from k3train.monitoring.wording import amount
    from k3train.rundir import RunDir
    from k3train.rundir.checkpoints import committed

    rows = [checkpoint.summary() for checkpoint in committed(RunDir.open(run))]
    if json:
        print_json(rows)
        return
    for row in rows:
        details = (
            row["damage"] or f"{amount(row['bytes'], 'B'):>8}  {time.strftime('%F %T', time.localtime(row['time']))}"
        )
        say(f"step {row['step']:<8}  {details}")
    if not rows:
        say("no checkpoint yet")


@app.command()
def verify(
    run: RunPath, step: Annotated[int | None, typer.Option(help="By default, all.")] = None, json: Json = False
) -> None:
    """Read every byte of a run's checkpoints. Exit 1 if any is damaged."""
    from k3train.checkpoint.reader import find_damage
    from k3train.rundir.checkpoints import choose, committed
    from k3train.storage import locate

    folder, chosen = choose(run, step)
    whole_run = step is None and chosen.folder != locate(run)
    results: list[dict[str, Any]] = []
    for checkpoint in committed(folder) if whole_run else [chosen]:
        results.append({"step": checkpoint.step, "damage": find_damage(checkpoint)})
        if not json:
            say(f"step {checkpoint.step}: " + (f"damaged: {results[-1]['damage']}" if results[-1]["damage"] else "ok"))
    if json:
        print_json(results)
    if any(result["damage"] for result in results):
        raise typer.Exit(EXIT_FAILED)


@app.command()
def export(
    run: RunPath,
    out: Annotated[str, typer.Option(help="A new folder, local or s3://.")],
    format: Annotated[
        Format, typer.Option(help="The training precision, or the release's MXFP4 experts.")
    ] = Format.plain,
    step: Step = None,
) -> None:
    """Write a checkpoint in the released Hugging Face layout."""
    from k3train.rundir.checkpoints import choose

    folder, checkpoint = choose(run, step)

    from k3train.checkpoint.export import Export
    from k3train.monitoring.wording import amount
    from k3train.storage import locate

    job = Export(folder, checkpoint, packed=format == Format.mxfp4)
    with byte_progress("exporting", job.layout.total_bytes) as progress:
        job.write(locate(out), progress)
    size = amount(job.layout.total_bytes, "B")
    say(f"exported step {checkpoint.step} to {out}: {size} in {len(job.layout.files)} files")


def evaluate(
    source: Annotated[str, typer.Argument(metavar="RUN", help="A run, one of its checkpoints, or a released folder.")],
    rest: Annotated[
        list[str] | None, typer.Argument(metavar="[DATASET | KEY=VALUE]...", help="Such as parallel.dp=8.")
    ] = None,
    data: Annotated[
        list[str] | None, typer.Option(help="A prepared dataset. By default, what the run validates on.")
    ] = None,
    step: Step = None,
    sequences: Annotated[int | None, typer.Option(min=1, help="How many, evenly spaced. By default, all.")] = None,
    json: Json = False,
) -> None:
    """Give a checkpoint's loss on any dataset."""
    from k3train.launch import evaluation
    from k3train.storage import locate

    overrides = [word for word in rest or () if "=" in word and not locate(word).names()]
    datasets = [*(data or ()), *(word for word in rest or () if word not in overrides)]
    if (result := evaluation.evaluate(source, step, datasets, overrides, sequences)) is None:
        return
    if not math.isfinite(result["loss"]):
        raise InputError(f"the loss of {source} is not finite: its weights hold NaN or have diverged")
    if json:
        print_json(result)
    else:
        print_rows({"step": result["step"], "loss": f"{result['loss']:.4f}", "tokens": f"{result['tokens']:,}"})
