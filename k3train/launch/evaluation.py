"""Starts the ranks that evaluate a checkpoint or a released folder. It takes no lease and changes no run."""

from __future__ import annotations

import json
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from k3train.config import Config, load_config
from k3train.config.loader import from_dict, with_overrides
from k3train.config.saving import escape
from k3train.config.stages import stage_at
from k3train.data.manifest import Manifest
from k3train.data.sources import check_sources, prepared
from k3train.errors import InputError
from k3train.launch.api import place
from k3train.launch.checks import check_pretrained
from k3train.launch.placement import Rendezvous
from k3train.launch.ranks import Ranks
from k3train.planner.layout import check_layout
from k3train.rundir.checkpoints import choose
from k3train.rundir.continuity import check_continues, check_same_tokenizer
from k3train.storage import locate


def evaluate(
    source: str, step: int | None, datasets: Sequence[str], overrides: Sequence[str], sequences: int | None
) -> dict[str, Any] | None:
    """On `datasets`, or else on what the run validates on. Only the launcher of rank 0 gets the result."""
    task: dict[str, Any] = {"folder": None, "step": None, "sequences": sequences}
    state = None
    if (locate(source) / "config.json").is_file():
        config = load_config(
            "tiny", [f"model.pretrained={json.dumps(escape(source))}", "data.seq_len=2048", "train.device=auto"]
        )
    else:
        _, checkpoint = choose(source, step)
        state = checkpoint.state()
        config = _alone(from_dict(state["config"]), checkpoint.step)
        task |= {"folder": str(checkpoint.folder), "step": checkpoint.step}
    for path in datasets:
        Manifest.read(prepared(path))
    if datasets:
        overrides = [f"data.sources={json.dumps(escape(list(datasets)))}", *overrides]
    config = with_overrides(config, overrides)
    if not config.was_typed("data.validation") and config.was_typed("data.sources"):
        config = config.replace(data={"validation": config.data.sources})
    elif state is None and not config.data.validation:
        raise InputError(f"{source} is a model without a run, so name a dataset: k3 eval {source} --data DIR")
    if config.data.validation:
        config = config.replace(data={"sources": config.data.validation})

    config, placement = place(config)
    config = config.replace(train={"global_batch": config.train.micro_batch * (config.parallel.dp or 1)})
    check_layout(config)
    tokenizer = check_sources(config)
    if state:
        check_continues(config, state)
        check_same_tokenizer(state, tokenizer.name, tokenizer.fingerprint)
    else:
        check_pretrained(config, tokenizer)

    logs = Path(tempfile.mkdtemp(prefix="k3-eval-"))
    with closing(Rendezvous(placement, Path.cwd())) as rendezvous:
        meeting = rendezvous.open(0) if placement.leads else rendezvous.wait(config.parallel.timeout_seconds)
        Ranks(config, placement, meeting, rendezvous.listener, logs, task).wait()
    result = locate(logs / "result.json").read_json() if placement.leads else None
    shutil.rmtree(logs)
    if result and result["loss"] is None:
        raise InputError(f"{source} held no tokens out, so name a dataset: k3 eval {source} --data DIR")
    return result


def _alone(config: Config, step: int) -> Config:
    """The run's settings at `step`, for one process on whatever device is here."""
    stage = stage_at(config, step)
    config = config.model_copy(update={"stages": (), "parallel": type(config.parallel)()})
    device = "auto" if config.train.device == "cuda" else config.train.device
    return config.replace(
        data={"sources": stage.sources, "seq_len": stage.seq_len},
        train={"micro_batch": stage.micro_batch, "device": device},
    )
