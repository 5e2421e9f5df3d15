"""``k3 plan``: ranks the parallel layouts that fit some GPUs.

A rehearsal (``--rehearse``) runs a layout on fake tensors, to measure the memory and traffic that the plan estimates.
"""

from __future__ import annotations

import gc
import math
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from k3train.cli.common import Json, Overrides, inform, print_json, say
from k3train.cli.options import Price, positive_option
from k3train.errors import EXIT_FAILED, InputError

if TYPE_CHECKING:
    from k3train.workflows.plan import PlanJob

# A search keeps millions of small objects. At Python's default, looking for garbage among them takes a fifth of it.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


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
    gpu_memory: Annotated[float | None, positive_option("A GPU's memory in GiB.")] = None,
    tflops: Annotated[float | None, positive_option("Its dense bfloat16 peak.")] = None,
    memory_bandwidth: Annotated[float | None, positive_option("Of its memory, in GB/s.")] = None,
    nvlink_bandwidth: Annotated[float | None, positive_option("GB/s for each GPU, one way.")] = None,
    network_bandwidth: Annotated[float | None, positive_option("The same between nodes. Default 50.")] = None,
    host_bandwidth: Annotated[float | None, positive_option("The same to the host.")] = None,
    gpus_per_node: Annotated[
        int | None, typer.Option(min=1, max=1024, help="By default, the kind's usual number.")
    ] = None,
    nvlink_gpus: Annotated[int | None, typer.Option(min=1, max=4096, help="The GPUs of an NVLink domain.")] = None,
    host_memory: Annotated[float | None, positive_option("A node's memory in GiB.")] = None,
    storage_bandwidth: Annotated[
        float | None, positive_option("Of the shared file system, in GB/s. Default 100.")
    ] = None,
    mtbf_hours: Annotated[float | None, positive_option("Between faults, for one GPU. Default 50000.")] = None,
    restart_seconds: Annotated[float | None, positive_option("From a fault to the next step. Default 600.")] = None,
    media_share: Annotated[float, typer.Option(min=0, max=1, help="The share of tokens that come from images.")] = 0.25,
    price: Price = None,
    from_step: Annotated[
        int | None, typer.Option(min=0, help="Count the days and tokens of the steps after this one.")
    ] = None,
    json: Json = False,
) -> None:
    """Rank the layouts that fit some GPUs, with the run's days and cost.

    Overrides stay as typed; all else of the layout is searched. Exit status 1 means that none fits, or that a rehearsal
    failed or went over the GPU's memory.
    """
    from k3train.cli.render.plan import plan_text, rehearsal_text
    from k3train.workflows.plan import PlanJob

    if math.isnan(media_share):
        raise InputError("--media-share must be a number from 0 to 1")
    overrides = overrides or []
    hardware = {
        "memory_gib": gpu_memory,
        "tflops": tflops,
        "memory_bandwidth": memory_bandwidth,
        "nvlink_bandwidth": nvlink_bandwidth,
        "network_bandwidth": network_bandwidth,
        "host_bandwidth": host_bandwidth,
        "gpus_per_node": gpus_per_node,
        "nvlink_gpus": nvlink_gpus,
        "host_memory_gib": host_memory,
        "host_budget_gib": host_memory,
    }
    job = PlanJob(
        config,
        overrides,
        gpus=gpus,
        gpu=gpu,
        hardware=hardware,
        media_share=media_share,
        price=price,
        from_step=from_step,
    )
    if job.config.draft.tune:
        _plan_draft(job, rehearse=rehearse, json=json)
        return
    reliability = {"mtbf_hours": mtbf_hours, "restart_seconds": restart_seconds, "storage_bandwidth": storage_bandwidth}
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    result = job.rank_layouts(top, reliability)
    if given and not result["given"]:
        raise InputError(result["given_fault"])
    details_given = (given or rehearse) and result["given"] is not None
    if not json:
        say(
            plan_text(
                result, [config, *overrides], details_given=details_given, unicode="utf" in sys.stdout.encoding.lower()
            )
        )
    fits = bool(result["layouts"]) and (not given or result["given"]["fits"])
    rehearsal = job.rehearse(result, inform, given=details_given) if rehearse else None
    if rehearsal:
        result["rehearsal"] = rehearsal
        fits = rehearsal["fits"]
        if not json:
            say(rehearsal_text(result))
    if json:
        print_json(result)
    if not fits:
        raise typer.Exit(EXIT_FAILED)


def _plan_draft(job: PlanJob, *, rehearse: bool, json: bool) -> None:
    """Plans a run that tunes a draft model, for which only a rehearsal is possible."""
    from k3train.cli.render.plan import draft_rehearsal_text

    if not rehearse:
        raise InputError(
            "k3 plan cannot rank layouts for draft.tune=true. Give one, and add --rehearse to measure its memory."
        )
    rehearsal = job.rehearse_draft(inform)
    if json:
        print_json({"rehearsal": rehearsal})
    else:
        say(draft_rehearsal_text(rehearsal, job.hardware.usable_bytes))
    if not rehearsal["fits"]:
        raise typer.Exit(EXIT_FAILED)
