"""Which forms of the operators a config may use, the sizes to try them at, and which of them wins."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib import metadata

import torch

from k3train.config import Config
from k3train.config.backends import obstacle
from k3train.config.parallel_checks import uses_ulysses
from k3train.config.phases import stages_of
from k3train.errors import some
from k3train.kernels.autoselect import Trial, affordable, try_forms
from k3train.kernels.selection_inputs import KernelSizes
from k3train.model.balancing import BINS

_IN_FLA = ("kda", "residuals")


def rank_sizes(config: Config) -> KernelSizes:
    """Of the stage with the longest rows. Experts are taken to get even shares, under any ``parallel.ep``."""
    model = config.model
    tp = config.parallel.tp
    cp = config.parallel.cp
    stage = max(stages_of(config), key=lambda stage: (stage.seq_len, stage.micro_batch))
    length = stage.seq_len // cp
    ulysses = uses_ulysses(config)
    return KernelSizes(
        dtype=config.train.dtype,
        rows=stage.micro_batch,
        length=length,
        attended=stage.seq_len if ulysses or cp == 1 else length // 2,
        tokens=stage.micro_batch * length // tp,
        hidden=model.hidden_size,
        sources=math.ceil(model.num_hidden_layers / model.attn_res_block_size) + 1,
        eps=model.rms_norm_eps,
        kda_heads=model.kda_num_heads // tp,
        kda_width=model.kda_head_dim,
        taps=model.short_conv_kernel_size,
        lower_bound=model.gate_lower_bound,
        segments=cp > 1,
        heads=model.num_attention_heads // (tp * cp if ulysses else tp),
        key_width=model.qk_nope_head_dim + model.qk_rope_head_dim,
        value_width=model.v_head_dim,
        blocks=cp > 1 and not ulysses,
        experts=model.num_experts,
        chosen=model.num_experts_per_token,
        bins=BINS,
        latent=model.routed_expert_hidden_size,
        expert_width=model.moe_intermediate_size,
        dense_width=model.num_shared_experts * model.moe_intermediate_size // tp,
        caps=(model.activation_situ_beta, model.activation_situ_linear_beta),
        vocabulary=model.vocab_size // tp,
    )


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


def versions() -> dict[str, str | None]:
    found: dict[str, str | None] = {"torch": str(torch.__version__)}
    for name in ("triton", "fla-core"):
        found[name] = next((distribution.version for distribution in metadata.distributions(name=name)), None)
    return found


def backends_of(operator: str) -> tuple[str, ...]:
    return ("torch", "triton", "fla") if operator in _IN_FLA else ("torch", "triton")


def demanded(config: Config, operator: str) -> str | None:
    """The back end that ``kernels.backend`` leaves no choice but."""
    return config.kernels.backend if config.kernels.backend in backends_of(operator) else None


def try_candidates(config: Config, operator: str, device: torch.device, begin: Callable[[str], None]) -> list[Trial]:
    """One for each back end that has the operator, tried or not."""
    reasons = {backend: _why_untried(config, operator, backend, device) for backend in backends_of(operator)}
    usable = [backend for backend, reason in reasons.items() if not reason]
    tried = try_forms(operator, usable, affordable(rank_sizes(config), device), device, begin)
    return tried + [Trial(operator, backend, problem=reason) for backend, reason in reasons.items() if reason]


def _why_untried(config: Config, operator: str, backend: str, device: torch.device) -> str | None:
    wanted = demanded(config, operator)
    if wanted and backend not in (wanted, "torch"):
        return f"kernels.backend={wanted}"
    if backend == "fla" and not wanted and config.train.deterministic:
        return "it tunes itself anew at each start, and train.deterministic=true"
    return obstacle(backend, on_cpu=device.type == "cpu")


def uneven_installation(by_rank: Sequence[Sequence[Trial]], nodes: Sequence[str]) -> str | None:
    """An error's message, if some ranks could not try a back end that others could."""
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


def over_ranks(by_rank: Sequence[Sequence[Trial]], nodes: Sequence[str]) -> list[Trial]:
    """A form is as slow as on its slowest rank, and has failed if it has on any."""
    merged = []
    for backend in backends_of(by_rank[0][0].operator):
        trials = [next(trial for trial in own if trial.backend == backend) for own in by_rank]
        out = [rank for rank, trial in enumerate(trials) if trial.problem]
        if not out:
            error = max(t.error or 0 for t in trials)
            seconds = max(t.seconds or 0 for t in trials)
            merged.append(replace(trials[0], error=error, seconds=seconds))
        elif len(out) == len(trials):
            merged.append(trials[0])
        else:
            first = trials[out[0]]
            more = f" (and {len(out) - 1} more)" if out[1:] else ""
            where = f"on rank {out[0]} on {nodes[out[0]]}{more}"
            merged.append(replace(first, problem=f"{where}, {first.problem}"))
    return merged


def winner(config: Config, trials: Sequence[Trial]) -> Trial:
    """Of one operator's trials. A back end that the config demands wins even if it failed."""
    if wanted := demanded(config, trials[0].operator):
        return next(trial for trial in trials if trial.backend == wanted)
    return min(trials, key=lambda trial: math.inf if trial.seconds is None else trial.seconds)
