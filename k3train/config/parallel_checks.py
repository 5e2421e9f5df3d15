"""Refuses a parallel layout that cannot work, and names the nearest values that can."""

from __future__ import annotations

from collections.abc import Callable

from k3train.config import Config
from k3train.config.phases import PhaseSettings, key_of, phases_of, segments_of
from k3train.errors import InputError

# Called as require(key, value, fits, problem). It raises InputError unless fits(value).
Require = Callable[[str, int, Callable[[int], bool], str], None]
_SEARCH_DISTANCE = 1 << 15  # How far from a refused value `_nearest` looks.


def world_size(config: Config) -> int:
    """Returns the number of ranks. Expert parallelism adds none: it regroups the ranks of dp, tp and cp."""
    parallel = config.parallel
    return (parallel.dp or 1) * parallel.tp * parallel.cp * parallel.pp


def ranks_per_node_asked(config: Config) -> int | None:
    """Returns the ranks of one node, if the config gives their number."""
    slurm = config.slurm
    return config.parallel.ranks_per_node or slurm.ranks_per_node or slurm.gres_gpus or slurm.gpus_per_node or None


def fit_to_ranks(config: Config, ranks: int, source: str) -> Config:
    """Returns the config with the ``parallel.dp`` that uses all `ranks`. Errors say that `source` gave them."""
    parallel = config.parallel
    per_replica = parallel.tp * parallel.cp * parallel.pp
    if ranks % per_replica:
        raise InputError(
            f"{source} gives {ranks} ranks, which parallel.tp * parallel.cp * parallel.pp = {per_replica} "
            f"does not divide. Nearest numbers of ranks that fit: {_nearest(ranks, lambda n: n % per_replica == 0)}."
        )
    if parallel.dp not in (None, ranks // per_replica) and config.was_typed("parallel.dp"):
        raise InputError(
            f"parallel.dp={parallel.dp} needs {parallel.dp * per_replica} ranks, but {source} gives {ranks}. "
            f"Leave parallel.dp out, and it follows: {ranks // per_replica}."
        )
    return config.replace(parallel={"dp": ranks // per_replica})


def uses_ulysses(config: Config) -> bool:
    """Whether MLA's context parallelism trades tokens for heads (Ulysses), instead of gathering the latents."""
    parallel = config.parallel
    divides = config.model.num_attention_heads % (parallel.tp * parallel.cp) == 0
    return parallel.cp > 1 and parallel.context_attention != "latent" and divides


def _nearest(value: int, fits: Callable[[int], bool]) -> str:
    """Returns the nearest numbers below and above `value` that fit, as text."""
    below = next((n for n in range(value - 1, max(0, value - _SEARCH_DISTANCE), -1) if fits(n)), None)
    above = next((n for n in range(value + 1, value + _SEARCH_DISTANCE) if fits(n)), None)
    return ", ".join(str(n) for n in (below, above) if n is not None) or "none"


def _require(key: str, value: int, fits: Callable[[int], bool], problem: str) -> None:
    if not fits(value):
        raise InputError(f"{key}={value} {problem}. Nearest that fit: {_nearest(value, fits)}.")


def check_layout(config: Config) -> None:
    """Raises `InputError` if the parallel degrees do not suit the model and the batch sizes."""
    _check(config, _require)


def is_valid(config: Config) -> bool:
    """Whether `check_layout` would pass. It is faster, since it does not search for the nearest values that fit."""

    def require(key: str, value: int, fits: Callable[[int], bool], problem: str) -> None:
        if not fits(value):
            raise InputError(key)

    try:
        _check(config, require)
    except InputError:
        return False
    return True


def _check(config: Config, require: Require) -> None:
    _check_rollouts(config)
    _check_tensor(config, require)
    _check_experts_and_data(config, require)
    _check_pipeline(config, require)
    for phase in phases_of(config):
        _check_batch(config, phase, require)
    if config.train.batch_ramp_start:
        _check_ramp(config)


def _check_rollouts(config: Config) -> None:
    degrees = {axis: getattr(config.parallel, axis) for axis in ("tp", "cp", "pp")}
    used = [f"parallel.{axis}={degree}" for axis, degree in degrees.items() if degree > 1]
    if config.rl.tasks and used and not config.rl.engine.enabled:
        raise InputError(
            "the built-in sampler runs under data and expert parallelism only, so without rl.engine, rl.tasks cannot "
            f"have {' or '.join(used)}. Sample on an engine, or give those ranks to parallel.dp={world_size(config)}; "
            "parallel.ep and parallel.sharding=zero3 then divide the weights among them."
        )


def _check_tensor(config: Config, require: Require) -> None:
    """Checks that tp divides all that it shards, and that cp divides the heads if Ulysses is asked for."""
    model = config.model
    parallel = config.parallel
    sharded = {
        name: getattr(model, name)
        for name in ("kda_num_heads", "num_attention_heads", "vocab_size", "intermediate_size")
    }
    sharded["num_shared_experts * model.moe_intermediate_size"] = model.num_shared_experts * model.moe_intermediate_size
    uneven = ", ".join(f"model.{name}={size}" for name, size in sharded.items() if size % parallel.tp)
    require(
        "parallel.tp", parallel.tp, lambda tp: all(n % tp == 0 for n in sharded.values()), f"does not divide {uneven}"
    )
    if parallel.context_attention == "ulysses":
        heads = model.num_attention_heads // parallel.tp
        problem = (
            f"does not divide a rank's {heads} MLA heads, as parallel.context_attention=ulysses needs; latent does not"
        )
        require("parallel.cp", parallel.cp, lambda cp: heads % cp == 0, problem)


def _check_experts_and_data(config: Config, require: Require) -> None:
    experts = config.model.num_experts
    parallel = config.parallel
    dp = parallel.dp or 1
    ranks = dp * parallel.tp * parallel.cp
    problem = f"must divide both the model's {experts} experts and dp*tp*cp={ranks}"
    if experts % parallel.ep == 0:
        problem += f" (parallel.dp={parallel.ep} would do)"
    require("parallel.ep", parallel.ep, lambda ep: experts % ep == 0 and ranks % ep == 0, problem)
    require("parallel.replicas", parallel.replicas, lambda n: dp % n == 0, f"does not divide parallel.dp={dp}")


def _check_pipeline(config: Config, require: Require) -> None:
    """Checks that every pipeline stage gets at least one layer."""
    layers = config.model.num_hidden_layers
    parallel = config.parallel
    stages = parallel.pp * parallel.virtual_stages
    if parallel.pp == 1 and (parallel.virtual_stages > 1 or parallel.schedule == "zero_bubble"):
        key = "virtual_stages" if parallel.virtual_stages > 1 else "schedule"
        raise InputError(f"parallel.{key}={getattr(parallel, key)} needs parallel.pp=2 or more")
    require("parallel.pp", parallel.pp, lambda pp: pp <= layers, f"is more than the model's {layers} layers")
    problem = f"makes {stages} stages under parallel.pp={parallel.pp}, more than the model's {layers} layers"
    require("parallel.virtual_stages", parallel.virtual_stages, lambda n: n * parallel.pp <= layers, problem)
    if parallel.stage_layers and (len(parallel.stage_layers), sum(parallel.stage_layers)) != (stages, layers):
        raise InputError(
            f"parallel.stage_layers={list(parallel.stage_layers)} must give the size of each of the {stages} stages, "
            f"and add up to the model's {layers} layers"
        )


def _check_batch(config: Config, phase: PhaseSettings, require: Require) -> None:
    """Checks that a phase's sequence length and batch divide evenly among the ranks and the schedule's rounds."""
    parallel = config.parallel
    longest = config.model.max_position_embeddings
    length_key = key_of(config, phase, "seq_len")
    batch_key = key_of(config, phase, "global_batch")
    if phase.seq_len > longest:
        raise InputError(f"{length_key}={phase.seq_len} is more than model.max_position_embeddings={longest}")
    # Context parallelism uses a zigzag split, in which each rank has two of 2 * cp equal segments.
    unit = parallel.tp * (2 * parallel.cp if parallel.cp > 1 else 1)
    factors = "2 * parallel.cp * parallel.tp" if parallel.cp > 1 else "parallel.tp"
    require(length_key, phase.seq_len, lambda n: n % unit == 0, f"is not a multiple of {factors} = {unit}")

    dp = parallel.dp or 1
    per_pass = dp * phase.micro_batch  # The sequences in one micro-batch of every data-parallel rank.
    factors = f"parallel.dp * {key_of(config, phase, 'micro_batch')} = {dp} * {phase.micro_batch} = {per_pass}"
    usable = [n for n in range(1, dp) if phase.global_batch % (n * phase.micro_batch) == 0]
    other_way = f" (parallel.dp={usable[-1]} would do)" if usable else ""
    require(batch_key, phase.global_batch, lambda n: n % per_pass == 0, f"does not divide by {factors}{other_way}")
    require(
        batch_key,
        phase.global_batch,
        lambda batch: _can_deal(config, batch, phase.micro_batch),
        f"gives {phase.global_batch // per_pass} micro-batches, which an interleaved schedule cannot deal into "
        f"equal rounds of at least parallel.pp={parallel.pp}",
    )


def _can_deal(config: Config, batch: int, micro_batch: int) -> bool:
    """Returns whether a batch divides evenly among the data-parallel ranks, and into the pipeline's rounds."""
    micro_batches, remainder = divmod(batch, (config.parallel.dp or 1) * micro_batch)
    return remainder == 0 and config.parallel.runnable_micro_batches(micro_batches) == micro_batches


def _check_ramp(config: Config) -> None:
    """Checks that the layout can run each batch of the ramp. Rounding one to fit would change the run."""
    train = config.train
    parallel = config.parallel
    for segment in segments_of(config):
        if _can_deal(config, segment.global_batch, segment.micro_batch):
            continue
        unit = (parallel.dp or 1) * segment.micro_batch
        factors = f"parallel.dp * {key_of(config, segment, 'micro_batch')}"
        problem = f"does not divide by {factors} = {unit}"
        if segment.global_batch % unit == 0:
            problem = f"an interleaved schedule cannot deal into equal rounds of at least parallel.pp={parallel.pp}"
            unit *= parallel.pp
        is_start = segment.global_batch == train.batch_ramp_start or train.batch_ramp_increment is None
        name = "batch_ramp_start" if is_start else "batch_ramp_increment"
        raise InputError(
            f"train.{name}={getattr(train, name)} gives a batch of {segment.global_batch} at step "
            f"{segment.first_step}, which {problem}. Make train.batch_ramp_start and train.batch_ramp_increment "
            f"multiples of {unit}. A run that is past step {train.batch_ramp_steps} can drop its ramp with "
            "train.batch_ramp_start=null."
        )
