"""Builds and checks the config of a job that scores a model: its ``model.pretrained``, on its ``benchmarks.tasks``."""

from __future__ import annotations

import math

from k3train.config import Config, load_config
from k3train.config.lora import LoraConfig
from k3train.config.lora_parameters import specs_with_lora
from k3train.config.parallel_checks import check_layout, world_size
from k3train.config.serialize import as_dict, differences
from k3train.errors import InputError
from k3train.monitoring.format import amount
from k3train.orchestrator.benchmarks.task_files import check_tasks
from k3train.orchestrator.pretrained_source import PretrainedSource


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
    train = {"device": device, "dtype": run.train.dtype, "lora": run.lora or LoraConfig()}
    train["qat"] = bool(run.lora and run.lora.packed_base)  # Until `with_model`, only this allows a packed base.
    return load_config("tiny").model_copy(update=sections).replace(train=train)


def with_model(config: Config, source: PretrainedSource) -> Config:
    """Returns the config for scoring `source`, in the precision that it was trained in."""
    model = source.model.without_mtp.model_copy(update={"pretrained": source.path})
    train = {"dtype": source.dtype, "qat": source.qat, "lora": source.lora or LoraConfig()}
    return config.model_copy(update={"model": model}).replace(train=train)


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
    needed = _bytes_of_weights(config)
    memory = GIB * max(KINDS[kind].memory_gib for kind in kinds_asked_for(config) or KINDS)
    if fitted.train.device == "cuda" and needed > ranks * memory:
        precision = "" if config.lora else " in float32"
        nodes = math.ceil(needed / (memory * ranks_per_node))
        raise InputError(
            f"the weights take {amount(needed, 'B')}{precision}, more than the {ranks} GPUs of "
            f"slurm.nodes={config.slurm.nodes} have. They alone need {nodes} nodes."
        )
    return with_checked_layout(fitted), gpus, ranks_per_node


def _bytes_of_weights(config: Config) -> int:
    """Returns the size of the ranks' shards. They are in float32, except for LoRA's base."""
    base_bytes = 2 if config.lora and config.train.dtype == "bfloat16" else 4
    specs = specs_with_lora(config.model, config.lora).values()
    return sum(math.prod(spec.shape) * (1 if spec.packed else 4 if spec.adapts else base_bytes) for spec in specs)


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
