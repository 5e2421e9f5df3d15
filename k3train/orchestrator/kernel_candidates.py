"""Decides which kernel backends a config may use, at which sizes they are tried, and which one wins."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from k3train.config import Config
from k3train.config.backends import LIBRARIES, installed_version, why_unavailable
from k3train.config.context_methods import exchanges_kda_heads, is_short_kda_segment
from k3train.config.parallel_checks import uses_ulysses
from k3train.config.phases import phases_of
from k3train.errors import some
from k3train.kernels.autoselect import Trial, limit_to_device, try_backends
from k3train.kernels.launch_settings import ALTERNATIVES, kernel_of, split_backend, with_alternatives
from k3train.kernels.libraries.limits import why_unsuited
from k3train.kernels.selection_inputs import KernelSizes
from k3train.model.balancing import BINS

# Other launch settings are timed only on sequences of this length or more. On shorter ones, the host sets the pace.
_SHORTEST_TUNED = 1024
# An alternative must save this share of its operator's time. Less may be noise.
_LEAST_GAIN = 0.01


def rank_sizes(config: Config) -> KernelSizes:
    """Returns the sizes of one rank's operators in the training phase with the longest sequences.

    It assumes that all experts get equal shares of the tokens, under any ``parallel.ep``.
    """
    model = config.model
    tp = config.parallel.tp
    cp = config.parallel.cp
    phase = max(phases_of(config), key=lambda phase: (phase.seq_len, phase.micro_batch))
    length = phase.seq_len // cp
    ulysses = uses_ulysses(config)
    trades_heads = exchanges_kda_heads(config) and is_short_kda_segment(length // 2, model.kda_head_dim)
    return KernelSizes(
        dtype=config.train.dtype,
        rows=phase.micro_batch,
        length=length,
        # Ulysses attends over whole sequences. Otherwise context parallelism splits them in zigzag order, and
        # attention runs on one of a rank's two segments at a time.
        attended=phase.seq_len if ulysses or cp == 1 else length // 2,
        tokens=phase.micro_batch * length // tp,
        hidden=model.hidden_size,
        sources=math.ceil(model.num_hidden_layers / model.attn_res_block_size) + 1,
        eps=model.rms_norm_eps,
        kda_heads=model.kda_num_heads // tp,
        kda_width=model.kda_head_dim,
        taps=model.short_conv_kernel_size,
        lower_bound=model.gate_lower_bound,
        segments=cp > 1 and not trades_heads,
        kda_ranks=cp if trades_heads else 1,
        heads=model.num_attention_heads // (tp * cp if ulysses else tp),
        key_width=model.qk_nope_head_dim + model.qk_rope_head_dim,
        value_width=model.v_head_dim,
        blocks=cp > 1 and not ulysses,
        experts=model.num_experts,
        local_experts=model.num_experts // config.parallel.ep,
        chosen=model.num_experts_per_token,
        bins=BINS,
        latent=model.routed_expert_hidden_size,
        expert_width=model.moe_intermediate_size,
        dense_width=model.num_shared_experts * model.moe_intermediate_size // tp,
        caps=(model.activation_situ_beta, model.activation_situ_linear_beta),
        vocabulary=model.vocab_size // tp,
    )


def device_name(device: torch.device) -> str:
    """Returns the GPU's model name, or ``cpu``."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


def versions() -> dict[str, str | None]:
    """Returns the versions of the kernel libraries, with None for one that is not installed."""
    names = ["triton", *(library.distribution for library in LIBRARIES.values())]
    return {"torch": str(torch.__version__)} | {name: installed_version(name) for name in names}


def backends_of(operator: str) -> tuple[str, ...]:
    """Returns the backends that implement `operator`."""
    return "torch", "triton", *(name for name, library in LIBRARIES.items() if operator in library.operators)


def prescribed_backend(config: Config, operator: str) -> str | None:
    """Returns the backend that ``kernels.backend`` prescribes for `operator`, or None if it leaves a choice."""
    return config.kernels.backend if config.kernels.backend in backends_of(operator) else None


def try_candidates(config: Config, operator: str, device: torch.device, begin: Callable[[str], None]) -> list[Trial]:
    """Checks and times each backend of `operator` on this rank. `begin` is called with a backend before its trial.

    A backend that may not or cannot be used gets a trial too, which has the reason.
    """
    sizes = limit_to_device(rank_sizes(config), device)
    reasons = {backend: _why_untried(config, operator, backend, device) for backend in backends_of(operator)}
    usable = [backend for backend, reason in reasons.items() if not reason]
    if "triton" in usable and _tunes(config, operator, sizes):
        usable += [with_alternatives([name]) for name in ALTERNATIVES.get(operator, {})]
    tried = try_backends(operator, usable, sizes, device, begin)
    return tried + [Trial(operator, backend, problem=reason) for backend, reason in reasons.items() if reason]


def _tunes(config: Config, operator: str, sizes: KernelSizes) -> bool:
    """Returns whether Triton's other launch settings are timed.

    They round differently, and their times are close. So ``train.deterministic`` does without them, lest two runs of
    one config choose differently. Float32 has fixed settings.
    """
    is_free = not (prescribed_backend(config, operator) or config.train.deterministic)
    return is_free and sizes.dtype == "bfloat16" and sizes.length >= _SHORTEST_TUNED


def _why_untried(config: Config, operator: str, backend: str, device: torch.device) -> str | None:
    """Returns the reason why `backend` is not to be tried, if there is one."""
    wanted = prescribed_backend(config, operator)
    if wanted and backend not in (wanted, "torch"):
        return f"kernels.backend={wanted}"
    if backend == "fla" and not wanted and config.train.deterministic:
        return "it tunes itself anew at each start, and train.deterministic=true"
    unavailable = why_unavailable(backend, on_cpu=device.type == "cpu")
    return unavailable or why_unsuited(operator, backend, rank_sizes(config), config.train.deterministic)


def uneven_installation(by_rank: Sequence[Sequence[Trial]], nodes: Sequence[str]) -> str | None:
    """Returns an error message if some ranks could not try a backend that others could."""
    for backend in backends_of(by_rank[0][0].operator):
        trials = [next(trial for trial in own if trial.backend == backend) for own in by_rank]
        untried = [rank for rank, trial in enumerate(trials) if trial.problem and not trial.failed]
        if 0 < len(untried) < len(trials):
            return (
                f"{backend} cannot be used on {some(dict.fromkeys(nodes[rank] for rank in untried))} "
                f"(rank {untried[0]}: {trials[untried[0]].problem}), but can by other ranks. "
                "Give all nodes the same packages, or set kernels.backend=torch"
            )
    return None


def merge_trials(by_rank: Sequence[Sequence[Trial]], nodes: Sequence[str]) -> list[Trial]:
    """Merges the ranks' trials. A backend is as slow as on its slowest rank, and has failed if it has on any."""
    merged = []
    for backend in (trial.backend for trial in by_rank[0]):
        trials = [next(trial for trial in own if trial.backend == backend) for own in by_rank]
        with_problem = [rank for rank, trial in enumerate(trials) if trial.problem]
        if not with_problem:
            error = max(t.error or 0 for t in trials)
            seconds = max(t.seconds or 0 for t in trials)
            merged.append(replace(trials[0], error=error, seconds=seconds))
        elif len(with_problem) == len(trials):
            merged.append(trials[0])
        else:
            first = trials[with_problem[0]]
            more = f" (and {len(with_problem) - 1} more)" if len(with_problem) > 1 else ""
            where = f"on rank {with_problem[0]} on {nodes[with_problem[0]]}{more}"
            merged.append(replace(first, problem=f"{where}, {first.problem}"))
    return merged


def winner(config: Config, trials: Sequence[Trial]) -> Trial:
    """Returns the fastest of one operator's trials. A backend that the config prescribes wins even if it failed."""
    if wanted := prescribed_backend(config, trials[0].operator):
        return next(trial for trial in trials if trial.backend == wanted)
    plain = [_tuned(trial, trials) for trial in trials if not split_backend(trial.backend)[1]]
    return min(plain, key=lambda trial: math.inf if trial.seconds is None else trial.seconds)


def _tuned(default: Trial, trials: Sequence[Trial]) -> Trial:
    """Returns a plain backend's trial as it would be with the best alternative of each kernel.

    An operator's kernels run one after another, so what their alternatives save adds up.
    """
    if default.seconds is None:
        return default
    best: dict[str, tuple[float, str]] = {}  # For each kernel, the seconds saved and the alternative.
    for trial in trials:
        plain, alternatives = split_backend(trial.backend)
        saved = 0.0 if trial.seconds is None else default.seconds - trial.seconds
        if plain == default.backend and alternatives and saved >= _LEAST_GAIN * default.seconds:
            kernel = kernel_of(alternatives[0])
            best[kernel] = max(best.get(kernel, (0.0, "")), (saved, alternatives[0]))
    if not best:
        return default
    backend = with_alternatives([name for _, name in best.values()])
    return replace(default, backend=backend, seconds=default.seconds - sum(saved for saved, _ in best.values()))
