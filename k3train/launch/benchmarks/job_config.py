"""Builds and checks the config of a job that scores a model: its ``model.pretrained``, on its ``benchmarks.tasks``."""

from __future__ import annotations

import math

from k3train.config import Config, load_config
from k3train.config.flops import parameters
from k3train.config.parallel_checks import check_layout, world_size
from k3train.config.serialize import as_dict, differences
from k3train.errors import InputError
from k3train.monitoring.format import amount
from k3train.orchestrator.benchmarks.task_files import check_tasks
from k3train.orchestrator.pretrained_source import PretrainedSource

_BYTES_PER_WEIGHT = 4  # The ranks keep their shards in float32.


def side_job_config(run: Config, *, on_slurm: bool) -> Config:
    """Returns the config of a run's side job, without the checkpoint. It has none of the run's data or plugins."""
    settings = run.benchmarks
    slurm = settings.slurm.on_top_of(run.slurm)
    own_gpus = settings.slurm.gpus_per_node
    if settings.device or not on_slurm:
        device: str = settings.device or "cpu"
    else:
        device = run.train.device if own_gpus is None else ("cuda" if own_gpus else "cpu")
    if device == "cpu" and run.train.device != "cpu" and own_gpus is None:
        slurm = settings.slurm.model_copy(update={"gpus_per_node": 0}).on_top_of(run.slurm)
    sections = {"run": run.run, "model": run.model.without_mtp, "benchmarks": settings, "slurm": slurm}
    sections |= {"parallel": settings.parallel, "resilience": run.resilience.model_copy(update={"preflight": False})}
    if device != "cpu" or run.train.device == "cpu":
        sections["kernels"] = run.kernels
    return load_config("tiny").model_copy(update=sections).replace(train={"device": device, "dtype": run.train.dtype})


def with_model(config: Config, source: PretrainedSource) -> Config:
    """Returns the config for scoring `source`, in the precision that it was trained in."""
    model = source.model.without_mtp.model_copy(update={"pretrained": source.path})
    return config.model_copy(update={"model": model}).replace(train={"dtype": source.dtype, "qat": source.qat})


def with_checked_layout(config: Config) -> Config:
    """Returns the config with a pass's size as its batch, by which kernels are chosen. Refuses a wrong layout."""
    parallel = config.parallel
    longest = config.model.max_position_embeddings
    if (config.benchmarks.max_length or 0) > longest:
        raise InputError(
            f"benchmarks.max_length={config.benchmarks.max_length} is more than model.max_position_embeddings={longest}"
        )
    unit = 2 * parallel.cp * parallel.tp
    length = max(min(config.benchmarks.batch_tokens, longest) // unit, 1) * unit
    batch = {"micro_batch": 1, "global_batch": (parallel.dp or 1) * parallel.pp}
    config = config.replace(data={"seq_len": length}, train=batch)
    check_layout(config)
    return config


def fit_to_slurm(config: Config) -> tuple[Config, int, int]:
    """Returns the config fitted to its Slurm job, and a node's GPUs and ranks. Refuses a job that is too small."""
    from k3train.launch.memory_check import kinds_asked_for
    from k3train.launch.slurm.submit import as_job
    from k3train.planner.hardware import GIB, KINDS

    fitted, gpus, ranks_per_node = as_job(config)
    ranks = world_size(fitted)
    if config.parallel.dp not in (None, fitted.parallel.dp):
        raise InputError(f"parallel.dp={config.parallel.dp} does not suit the job's {ranks} ranks. Leave it out.")
    needed = _BYTES_PER_WEIGHT * parameters(config.model).total
    memory = GIB * max(KINDS[kind].memory_gib for kind in kinds_asked_for(config) or KINDS)
    if fitted.train.device == "cuda" and needed > ranks * memory:
        nodes = math.ceil(needed / (memory * ranks_per_node))
        raise InputError(
            f"the weights take {amount(needed, 'B')} in float32, more than the {ranks} GPUs of "
            f"slurm.nodes={config.slurm.nodes} have. They alone need {nodes} nodes."
        )
    return with_checked_layout(fitted), gpus, ranks_per_node


def check_side_job(config: Config, *, on_slurm: bool) -> None:
    """Raises `InputError` if the run's ``benchmarks`` section cannot work, or has settings and no tasks."""
    settings = config.benchmarks
    if not settings.tasks:
        changed = differences(type(settings)().model_dump(mode="json"), as_dict(config)["benchmarks"])
        typed = [key for key in changed if config.was_typed(f"benchmarks.{key}")]
        if typed and not config.was_typed("benchmarks.tasks"):
            raise InputError(f"benchmarks.{typed[0]} would have no effect without benchmarks.tasks")
        return
    check_tasks(settings)
    job = side_job_config(config, on_slurm=on_slurm)
    try:
        if on_slurm:
            fit_to_slurm(job)
        else:
            with_checked_layout(job)
    except InputError as error:
        raise InputError(f"in the side job, as benchmarks.parallel and benchmarks.slurm set it: {error}") from None
