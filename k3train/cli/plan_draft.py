"""``k3 plan`` for a run that tunes a draft. The planner does not know its step, but a rehearsal runs it."""

from __future__ import annotations

import typer

from k3train.cli.common import print_json, say, warn
from k3train.config import Config
from k3train.config.parallel_checks import fit_to_ranks
from k3train.errors import EXIT_FAILED, InputError
from k3train.monitoring.format import amount
from k3train.planner.dry_run.rehearse import rehearse
from k3train.planner.hardware import GIB, Hardware

_TRAINER = "k3train.posttrain.draft.train_module:DraftTrainModule"


def plan_draft(config: Config, hardware: Hardware, gpus: int, media_share: float, rehearsing: bool, json: bool) -> None:
    if not rehearsing:
        raise InputError(
            "k3 plan cannot rank layouts for draft.tune=true. Give one, and add --rehearse to measure its memory."
        )
    config = fit_to_ranks(config, gpus, "--gpus")
    found = rehearse(config, media_share=media_share, progress=warn, trainer=_TRAINER)
    peak = max(stage["peak_bytes"] for stage in found["stages"])
    fits = peak <= hardware.usable_bytes
    if json:
        print_json({"rehearsal": {"layout": "given", "peak_memory_gib": peak / GIB, "fits": fits} | found})
    else:
        say(
            f"The draft's tuning {'fits' if fits else 'DOES NOT FIT'} in the given layout: {peak / GIB:,.2f} GiB at "
            f"the peak, where tensors may take {hardware.usable_bytes / GIB:,.1f} GiB. "
            f"Its checkpoint is {amount(found['checkpoint_bytes'], 'B')}. A rank exchanges with up to "
            f"{found['peers']:,} peers by all-to-all or point to point. {' '.join(found['notes'])}"
        )
    if not fits:
        raise typer.Exit(EXIT_FAILED)
