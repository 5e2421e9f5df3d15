"""``k3 checkpoint`` and its subcommands."""

from __future__ import annotations

import enum
import shlex
import time
from dataclasses import asdict
from typing import Annotated, Any

import typer

from k3train.cli.common import Json, Step, byte_progress, group, inform, print_json, say, warn
from k3train.cli.report import Uri
from k3train.errors import EXIT_FAILED, InputError, K3Error

app = group("List, verify, pin, release, prune, export and register checkpoints.")


class Format(enum.StrEnum):
    """The formats of an export."""

    plain = "plain"
    mxfp4 = "mxfp4"
    peft = "peft"


RunOrRemote = Annotated[str, typer.Argument(metavar="RUN", help="A run directory, or its checkpoint.remote.")]


@app.command("list")
def list_(run: RunOrRemote, json: Json = False) -> None:
    """List a run's committed checkpoints in all tiers, oldest first."""
    from k3train.checkpoint.store.catalog import Catalog
    from k3train.monitoring.format import amount

    catalog = Catalog(run, inform)
    rows = catalog.rows()
    base = catalog.base() if rows else None
    if json:
        print_json([row | {"base": base} for row in rows] if base else rows)
        return
    for row in rows:
        details = row["damage"]
        if not details:
            saved_at = time.strftime("%F %T", time.localtime(row["time"]))
            details = f"{amount(row['bytes'], 'B'):>8}  {saved_at}"
        say(f"step {row['step']:<8}  {details}  {', '.join(row['tiers'])}  {_notes(row)}".rstrip())
    if base:
        say(base["problem"] or f"These hold LoRA's adapters. Their base is {base['path'] or 'drawn from run.seed'}")
    if not rows:
        say("no checkpoint yet")


def _notes(row: dict[str, Any]) -> str:
    """Says what keeps a checkpoint from being pruned, and whether it is suspect."""
    notes = [name for name in ("pinned", "milestone") if row[name]]
    notes += [f"kept as the rollback target for step {step}" for step in row["way_back_from"]]
    # These are other runs that read the checkpoint, as their ``model.pretrained`` or as a teacher.
    notes += [f"held for {holder}" for holder in row["held_for"]]
    if row["suspect"]:
        notes.append("SUSPECT")
    return "; ".join(notes)


@app.command()
def verify(
    run: RunOrRemote, step: Annotated[int | None, typer.Option(help="By default, all.")] = None, json: Json = False
) -> None:
    """Read every byte of a run's checkpoints, in each tier that this machine can see. Exit 1 if any is damaged."""
    from k3train.workflows.checkpoints import copy_name, verify_checkpoints

    results = []
    for result in verify_checkpoints(run, step, inform):
        results.append(result)
        if not json:
            say(f"{copy_name(result.step, result.tier)}: " + (f"damaged: {result.damage}" if result.damage else "ok"))
    if json:
        print_json([asdict(result) for result in results])
    if any(result.damage for result in results):
        raise typer.Exit(EXIT_FAILED)


@app.command()
def pin(
    run: RunOrRemote,
    number: Annotated[int | None, typer.Argument(metavar="[STEP]", help="By default, the newest.")] = None,
    step: Annotated[int | None, typer.Option(hidden=True)] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Let retention have it again.")] = False,
) -> None:
    """Keep a checkpoint for good, on the shared file system and in S3."""
    from k3train.checkpoint.store.catalog import Catalog

    catalog = Catalog(run, inform)
    # The step may be given as an argument, or with the hidden option --step.
    chosen = step if number is None else number
    if chosen is None:
        chosen = catalog.newest_step()
    tiers = catalog.pin(chosen, not remove)
    say(f"{'unpinned' if remove else 'pinned'} step {chosen} ({', '.join(tiers)})")


@app.command()
def release(
    run: RunOrRemote,
    step: Annotated[int | None, typer.Option(help="Release this checkpoint only, from other runs' holds too.")] = None,
    json: Json = False,
) -> None:
    """Accept a spike, a divergence or a corruption finding, so that retention may remove its rollback target."""
    import k3train.oncall.release

    released = k3train.oncall.release.release(run, step, inform)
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
    run: RunOrRemote,
    keep: Annotated[int | None, typer.Option(min=1, help="By default, checkpoint.keep.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would go, and remove nothing.")] = False,
    json: Json = False,
) -> None:
    """Remove all but the newest checkpoints, the milestones, the pinned and the held."""
    from k3train.checkpoint.store.catalog import Catalog

    catalog = Catalog(run, inform)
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
    run: RunOrRemote,
    out: Annotated[str, typer.Option(help="A new folder, local or s3://.")],
    format: Annotated[
        Format, typer.Option(help="The training precision, the release's MXFP4 experts, or LoRA's adapters alone.")
    ] = Format.plain,
    step: Step = None,
    base: Annotated[str | None, typer.Option(metavar="PATH", help="Where LoRA's base has moved to.")] = None,
    register: Annotated[
        str | None, typer.Option(metavar="NAME", help="Also enter it in MLflow's model registry, under this name.")
    ] = None,
    uri: Uri = None,
) -> None:
    """Write a checkpoint in the Hugging Face format of the released model, or its adapters in PEFT's."""
    from k3train.monitoring.format import amount
    from k3train.storage import locate
    from k3train.workflows.checkpoints import prepare_export
    from k3train.workflows.register import Registration

    if uri and register is None:
        raise InputError("--uri says where to register the export, so it needs --register NAME")
    chosen_step, job = prepare_export(run, step, format, base, warn)
    warned = len(job.warnings)
    registration = None if register is None else Registration(job.record, register, uri, run)
    with byte_progress("exporting", job.layout.total_bytes) as progress:
        job.write(locate(out), progress)
    for warning in job.warnings[warned:]:
        warn(warning)
    size = amount(job.layout.total_bytes, "B")
    files = len(job.layout.files)
    say(f"exported step {chosen_step} to {out}: {size} in {files} {'file' if files == 1 else 'files'}")
    if registration and register:
        try:
            _say_registered(registration.enter(out))
        except K3Error as error:
            again = shlex.join(["k3", "checkpoint", "register", out, "--name", register])
            raise K3Error(f"{str(error).rstrip('.')}. The export is whole. To register it later: {again}") from None


@app.command("register")
def register_(
    export: Annotated[str, typer.Argument(metavar="EXPORT", help="A folder that k3 checkpoint export has written.")],
    name: Annotated[str, typer.Option(help="The registered model, of which it becomes a version.")],
    uri: Uri = None,
    json: Json = False,
) -> None:
    """Enter an export in MLflow's model registry, by reference, with its run, step, datasets and commit."""
    from k3train.checkpoint.store.export_record import ExportRecord
    from k3train.storage import locate
    from k3train.workflows.register import Registration

    entry = Registration(ExportRecord.read(locate(export)), name, uri).enter(export)
    if json:
        print_json(entry)
    else:
        _say_registered(entry)


def _say_registered(entry: dict[str, Any]) -> None:
    done = "registered it as" if entry["is_new"] else "it is already"
    say(f"{done} version {entry['version']} of {entry['name']}" + (f": {entry['url']}" if entry["url"] else ""))
