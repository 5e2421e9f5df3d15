"""Commands on checkpoints."""

from __future__ import annotations

import enum
import math
import time
from typing import Annotated, Any

import typer

from k3train.cli.common import Json, Step, byte_progress, group, print_json, print_rows, say, warn
from k3train.errors import EXIT_FAILED, InputError

app = group("List, verify, pin, release, prune and export checkpoints.")


class Format(enum.StrEnum):
    plain = "plain"
    mxfp4 = "mxfp4"


Store = Annotated[str, typer.Argument(metavar="RUN", help="A run directory, or its checkpoint.remote.")]


@app.command("list")
def list_(run: Store, json: Json = False) -> None:
    """List a run's committed checkpoints in all tiers, oldest first."""
    from k3train.checkpoint.store.catalog import Catalog
    from k3train.monitoring.format import amount

    rows = Catalog(run, warn).rows()
    if json:
        print_json(rows)
        return
    for row in rows:
        details = (
            row["damage"] or f"{amount(row['bytes'], 'B'):>8}  {time.strftime('%F %T', time.localtime(row['time']))}"
        )
        say(f"step {row['step']:<8}  {details}  {', '.join(row['tiers'])}  {_notes(row)}".rstrip())
    if not rows:
        say("no checkpoint yet")


def _notes(row: dict[str, Any]) -> str:
    notes = [name for name in ("pinned", "milestone") if row[name]]
    notes += [f"kept as the way back from step {step}" for step in row["way_back_from"]]
    notes += [f"held for {holder}" for holder in row["held_for"]]
    if row["suspect"]:
        notes.append("SUSPECT")
    return "; ".join(notes)


@app.command()
def verify(
    run: Store, step: Annotated[int | None, typer.Option(help="By default, all.")] = None, json: Json = False
) -> None:
    """Read every byte of a run's checkpoints, in each tier that this machine can see. Exit 1 if any is damaged."""
    from k3train.checkpoint.store.catalog import Catalog, folder_checkpoint

    catalog = None if (alone := folder_checkpoint(run)) else Catalog(run, warn)
    checkpoints = catalog.copies(step) if catalog else [alone] if alone else []
    if not checkpoints:
        raise InputError(f"{run} has no checkpoint yet")

    from k3train.checkpoint.reader import find_damage

    results: list[dict[str, Any]] = []
    for checkpoint in checkpoints:
        name = f"step {checkpoint.step}" + ("" if checkpoint.tier == "shared" else f" ({checkpoint.tier})")
        shards = catalog.shards_here(checkpoint) if catalog else checkpoint.folder
        if shards is None:
            warn(f"{name}: not read, since its shards are on other nodes. A resume checks them")
            continue
        damage = find_damage(checkpoint, shards)
        if damage is None or checkpoint.is_committed():  # A live run may have pruned it meanwhile.
            results.append({"step": checkpoint.step, "tier": checkpoint.tier, "damage": damage})
            if not json:
                say(f"{name}: " + (f"damaged: {damage}" if damage else "ok"))
    if json:
        print_json(results)
    if any(result["damage"] for result in results):
        raise typer.Exit(EXIT_FAILED)


@app.command()
def pin(
    run: Store,
    number: Annotated[int | None, typer.Argument(metavar="[STEP]", help="By default, the newest.")] = None,
    step: Annotated[int | None, typer.Option(hidden=True)] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Let retention have it again.")] = False,
) -> None:
    """Keep a checkpoint for good, on the shared file system and in S3."""
    from k3train.checkpoint.store.catalog import Catalog

    catalog = Catalog(run, warn)
    chosen = next((given for given in (number, step) if given is not None), None)
    chosen = catalog.newest_step() if chosen is None else chosen
    tiers = catalog.pin(chosen, not remove)
    say(f"{'unpinned' if remove else 'pinned'} step {chosen} ({', '.join(tiers)})")


@app.command()
def release(
    run: Store,
    step: Annotated[int | None, typer.Option(help="Release this checkpoint only, from other runs' holds too.")] = None,
    json: Json = False,
) -> None:
    """Accept a spike, a divergence or a corruption finding, so that retention may remove the way back."""
    from k3train.oncall.release import release as release_held

    released = release_held(run, step, warn)
    if json:
        print_json(released)
        return
    lines = [f"accepted: {reason}" for reason in released["anomalies"]]
    lines += [f"step {step} is no longer held for {holder}" for holder in released["holders"]]
    if released["finished"]:
        lines.append("the run now counts as finished")
    say("\n".join(lines) or "nothing was held")


@app.command()
def prune(
    run: Store,
    keep: Annotated[int | None, typer.Option(min=1, help="By default, checkpoint.keep.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would go, and remove nothing.")] = False,
    json: Json = False,
) -> None:
    """Remove all but the newest checkpoints, the milestones, the pinned and the held."""
    from k3train.checkpoint.store.catalog import Catalog

    catalog = Catalog(run, warn)
    settings = catalog.config().checkpoint
    removed = catalog.prune(settings.model_copy(update={"keep": keep or settings.keep}), dry_run=dry_run)
    if json:
        print_json([{"step": checkpoint.step, "tier": checkpoint.tier} for checkpoint in removed])
        return
    for checkpoint in removed:
        say(f"{'would remove' if dry_run else 'removed'} step {checkpoint.step} ({checkpoint.tier})")
    if not removed:
        say("nothing to remove")


@app.command()
def export(
    run: Store,
    out: Annotated[str, typer.Option(help="A new folder, local or s3://.")],
    format: Annotated[
        Format, typer.Option(help="The training precision, or the release's MXFP4 experts.")
    ] = Format.plain,
    step: Step = None,
) -> None:
    """Write a checkpoint in the released Hugging Face layout."""
    from k3train.checkpoint.store.catalog import choose, doubts_about

    checkpoint = choose(run, step)
    for doubt in doubts_about(checkpoint):
        warn(f"warning: {doubt}")

    from k3train.checkpoint.export import Export
    from k3train.monitoring.format import amount
    from k3train.storage import locate

    job = Export(checkpoint, packed=format == Format.mxfp4)
    for warning in job.warnings:
        warn(f"warning: {warning}")
    with byte_progress("exporting", job.layout.total_bytes) as progress:
        job.write(locate(out), progress)
    size = amount(job.layout.total_bytes, "B")
    say(f"exported step {checkpoint.step} to {out}: {size} in {len(job.layout.files)} files")


def _print_rewards(result: dict[str, Any]) -> None:
    several = result["domains"] if len(result["domains"]) > 1 else {}
    rows = {"step": result["step"]}
    for suffix, own in [("", result), *((f"/{domain}", own) for domain, own in several.items())]:
        rows[f"reward{suffix}"] = "none: no verifier scored it" if own["reward"] is None else f"{own['reward']:.4f}"
    counts = {name: f"{result[name]:,}" for name in ("answers", "truncated", "failed") if result[name]}
    print_rows(rows | {"length": f"{result['length']:.1f}"} | counts)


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
    """Give a checkpoint's loss on any dataset, or its reward on the problems that RL held out."""
    from k3train.storage import locate
    from k3train.workflows import evaluate as evaluation

    overrides = [word for word in rest or () if "=" in word and not locate(word).names()]
    datasets = [*(data or ()), *(word for word in rest or () if word not in overrides)]
    if (result := evaluation.evaluate(source, step, datasets, overrides, sequences)) is None:
        return
    if "reward" in result:
        return print_json(result) if json else _print_rewards(result)
    if not math.isfinite(result["loss"]):
        raise InputError(f"the loss of {source} is not finite: its weights hold NaN or have diverged")
    if json:
        print_json(result)
    else:
        print_rows({"step": result["step"], "loss": f"{result['loss']:.4f}", "tokens": f"{result['tokens']:,}"})
