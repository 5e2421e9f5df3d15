"""k3 plan."""

from __future__ import annotations

import gc
import math
from typing import TYPE_CHECKING, Annotated, Any

import typer

from k3train.checkpoint.store.pretrained import load_run_config
from k3train.cli.common import Json, Overrides, print_json, say, warn
from k3train.errors import EXIT_FAILED, InputError

if TYPE_CHECKING:
    from k3train.config import Config
    from k3train.planner.hardware import Hardware


def _figure(help: str) -> Any:
    def check(value: float | None) -> float | None:
        if value is not None and not 1e-9 < value < 1e15:
            raise typer.BadParameter("it must be a number above 0")
        return value

    return typer.Option(help=help, callback=check, show_default=False)


Gpu = Annotated[
    str | None,
    typer.Option(metavar="KIND", help="h100, h200, b200 or gb200. By default, as the config's slurm section suggests."),
]


def plan(
    config: Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file, a recipe or a run.")],
    overrides: Overrides = None,
    gpus: Annotated[
        int | None, typer.Option(min=1, max=1 << 20, help="By default, as many as the config asks for.")
    ] = None,
    gpu: Gpu = None,
    top: Annotated[int, typer.Option(min=1, help="How many layouts to list.")] = 5,
    given: Annotated[bool, typer.Option("--given", help="Detail the config's own layout, not the best.")] = False,
    rehearse: Annotated[
        bool,
        typer.Option(
            "--rehearse",
            help="Run the config's own layout on fake tensors, and compare. If it cannot run on these GPUs, the best.",
        ),
    ] = False,
    gpu_memory: Annotated[float | None, _figure("A GPU's memory in GiB.")] = None,
    tflops: Annotated[float | None, _figure("Its dense bfloat16 peak.")] = None,
    memory_bandwidth: Annotated[float | None, _figure("Of its memory, in GB/s.")] = None,
    nvlink_bandwidth: Annotated[float | None, _figure("GB/s for each GPU, one way.")] = None,
    network_bandwidth: Annotated[float | None, _figure("The same between nodes. Default 50.")] = None,
    host_bandwidth: Annotated[float | None, _figure("The same to the host.")] = None,
    gpus_per_node: Annotated[
        int | None, typer.Option(min=1, max=1024, help="By default, the kind's usual number.")
    ] = None,
    nvlink_gpus: Annotated[int | None, typer.Option(min=1, max=4096, help="The GPUs of an NVLink domain.")] = None,
    host_memory: Annotated[float | None, _figure("A node's memory in GiB.")] = None,
    storage_bandwidth: Annotated[float | None, _figure("Of the shared file system, in GB/s. Default 100.")] = None,
    mtbf_hours: Annotated[float | None, _figure("Between faults, for one GPU. Default 50000.")] = None,
    restart_seconds: Annotated[float | None, _figure("From a fault to the next step. Default 600.")] = None,
    media_share: Annotated[float, typer.Option(min=0, max=1, help="The share of tokens that are pictures.")] = 0.25,
    json: Json = False,
) -> None:
    """Rank the layouts that fit some GPUs. Overrides stay as typed; all else of the layout is searched.

    Exit status 1 means that none fits, or that a rehearsal failed or went over the GPU's memory.
    """
    from dataclasses import replace

    from k3train.cli.render import plan as plan_text
    from k3train.launch.memory_check import conditions_of
    from k3train.planner.checkpoint_interval import Reliability
    from k3train.planner.plan import Planner

    if math.isnan(media_share):
        raise InputError("--media-share must be a number from 0 to 1")
    gc.set_threshold(100_000)  # The search makes millions of small objects, and keeps many.
    loaded, fixed = _load(config, overrides or [])
    figures = _given(
        name="GPU" if gpu_memory and not gpu else None,
        memory_gib=gpu_memory,
        tflops=tflops or loaded.train.peak_tflops,
        memory_bandwidth=memory_bandwidth,
        nvlink_bandwidth=nvlink_bandwidth,
        network_bandwidth=network_bandwidth,
        host_bandwidth=host_bandwidth,
        gpus_per_node=gpus_per_node or _node_size(loaded),
        nvlink_gpus=nvlink_gpus,
        host_memory_gib=host_memory,
    )
    hardware = replace(_kind(loaded, gpu), **figures)
    if loaded.draft.tune:
        from k3train.cli.plan_draft import plan_draft

        return plan_draft(loaded, hardware, gpus or _asked_for(loaded, hardware, fixed), media_share, rehearse, json)
    reliability = _given(mtbf_hours=mtbf_hours, restart_seconds=restart_seconds, storage_bandwidth=storage_bandwidth)
    planner = Planner(loaded, fixed, hardware, conditions_of(loaded, media_share), Reliability(**reliability))
    values, configs = planner.plan(gpus or _asked_for(loaded, hardware, fixed), top)
    if given and not values["given"]:
        raise InputError(values["given_fault"])
    own = (given or rehearse) and values["given"] is not None
    if not json:
        say(plan_text.report(values, [config, *(overrides or [])], own=own))
    passed = bool(values["layouts"]) and not (given and not values["given"]["fits"])
    if rehearse and (chosen := configs["given" if own else "best"]):
        from k3train.config.flops import PICTURE_TOKENS, pictures
        from k3train.planner.dry_run.rehearse import rehearse as run

        layout = values["given"] if own else values["layouts"][0]
        length = layout["seq_len"]
        whole_pictures = pictures(length, planner.conditions.media_share) * PICTURE_TOKENS / length
        rehearsal = run(chosen, media_share=whole_pictures, progress=warn)
        peak = max(stage["peak_bytes"] for stage in rehearsal["stages"])
        planned = layout["rollouts"]["peak_memory_gib_by_phase"] if layout["rollouts"] else {}
        unrehearsed = [gib * 2**30 for phase, gib in planned.items() if phase != "training"]
        passed = max([peak, *unrehearsed]) <= hardware.usable_bytes
        values["rehearsal"] = {
            "layout": "given" if own else "best",
            "peak_memory_gib": peak / 2**30,
            "fits": passed,
        } | rehearsal
        if not json:
            say(plan_text.rehearsal(values))
    if json:
        print_json(values)
    if not passed:
        raise typer.Exit(EXIT_FAILED)


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _load(name: str, overrides: list[str]) -> tuple[Config, frozenset[str]]:
    """The config, which needs no data here, and the keys that the command line sets."""
    from k3train.checkpoint.store.pretrained import load_config
    from k3train.config import recipes
    from k3train.config.yaml_reader import parse_override
    from k3train.rundir import RunDir

    settings = [setting for text in overrides for setting in parse_override(text)]
    fixed = {s.key for s in settings} - {s.key for s in settings if s.key == "parallel.dp" and s.value is None}
    is_run = name not in recipes() and RunDir(name).exists()
    overrides = [*overrides, "data.sources=[unused]"]
    config = load_run_config(RunDir.open(name), overrides) if is_run else load_config(name, overrides)
    # As in k3 submit, to ask for GPUs overrules a recipe's train.device=cpu.
    if (config.slurm.gres_gpus or config.slurm.gpus_per_node) and not (is_run or config.was_typed("train.device")):
        config = config.replace(train={"device": "cuda"})
    return config, frozenset(fixed)


def _kind(config: Config, name: str | None) -> Hardware:
    from k3train.launch.memory_check import kinds_asked_for
    from k3train.planner.hardware import KINDS, hardware_of

    named = [KINDS[kind] for kind in kinds_asked_for(config)] or [KINDS["h100"]]
    return hardware_of(name) if name else min(named, key=lambda kind: kind.memory_gib)


def _node_size(config: Config) -> int | None:
    """A recipe's is no fact about the user's nodes."""
    slurm = config.slurm
    typed = (getattr(slurm, name) for name in ("ranks_per_node", "gpus_per_node") if config.was_typed(f"slurm.{name}"))
    return next(filter(None, typed), slurm.gres_gpus)


def _asked_for(config: Config, hardware: Hardware, fixed: frozenset[str]) -> int:
    from k3train.config.parallel_checks import world_size

    slurm = config.slurm
    each = slurm.ranks_per_node or slurm.gres_gpus or slurm.gpus_per_node
    if ("parallel.dp" in fixed and "slurm.nodes" not in fixed) or (each is None and slurm.nodes == 1):
        return world_size(config)
    return slurm.nodes * (each or (1 if config.train.device == "cpu" else hardware.gpus_per_node))
