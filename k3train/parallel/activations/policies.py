"""Ties the config's memory policies to a stage's modules and operators. docs/memory.md says what each kind holds."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from k3train.config.memory import KINDS, MemoryConfig
from k3train.kernels.registry import ops
from k3train.model.backbone import DecoderLayer
from k3train.model.kda import KDA
from k3train.model.layers import FeedForward, Linear, RMSNorm
from k3train.model.mla import MLA
from k3train.model.moe import Experts, Router, TokenDispatcher
from k3train.model.vision import Vision, VisionBlock
from k3train.parallel.activations.recompute import once
from k3train.parallel.activations.saved_tensors import SavedTensorManager, derived, open_ledger, opened

Call = Callable[..., Any]
_ELEMENTWISE = ("mix_and_norm", "short_convolution", "gated_rms_norm", "situ_glu", "round_to_mx")
_SUBLAYERS = {DecoderLayer: "residuals", KDA: "kda", MLA: "mla", FeedForward: "feed_forward", VisionBlock: "vision"}


def apply_memory_policies(stage: nn.Module, memory: MemoryConfig) -> None:
    """After the other seams are replaced, so that a recomputation repeats their exchanges too."""
    policies = {memory.policy(kind) for kind in KINDS if kind != "dispatch"}
    # With all else kept, only the experts' saved tensors pass through Python.
    everywhere = policies != {"keep"}
    stage.forward = functools.partial(_stage, memory, everywhere, stage.forward)
    for name, module in stage.named_modules():
        if isinstance(module, Experts):
            _wrap(module, "feed_forward", functools.partial(_sublayer, "experts", []))
        if type(dispatch := getattr(module, "dispatch", None)) is TokenDispatcher:
            _wrap(dispatch, "spread", _local_dispatch)
        if not everywhere:
            continue
        if kind := _SUBLAYERS.get(type(module)):
            _wrap(module, "forward", functools.partial(_sublayer, kind, list(module.modules())))
        if isinstance(module, Vision):
            _wrap(module, "forward", _around_vision_blocks)
        elif isinstance(module, MLA):
            _wrap(module.attend, "expand", functools.partial(_elementwise, False))
        elif isinstance(module, RMSNorm):
            _wrap(module, "forward", functools.partial(_elementwise, True))
        elif isinstance(module, Router):
            module.choose = functools.partial(_choose_once, module.choose)  # type: ignore[method-assign]
        # Attention's backward pass needs the very queries from which its log-sum-exp came.
        elif isinstance(module, Linear) and any("fp8" in p for p in policies) and not name.endswith("q_b_proj"):
            _wrap(module, "forward", _product)


def _managed(manage: Call, call: Call) -> Call:
    """``manage(ledger, call, *arguments)`` while a training pass is being recorded, and else the plain call."""

    def managed(*arguments: Any) -> Any:
        ledger = open_ledger()
        return manage(ledger, call, *arguments) if ledger and torch.is_grad_enabled() else call(*arguments)

    return managed


def _wrap(owner: Any, name: str, manage: Call) -> None:
    setattr(owner, name, _managed(manage, getattr(owner, name)))


def _stage(memory: MemoryConfig, everywhere: bool, forward: Call, *arguments: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments)
    ledger = SavedTensorManager(memory)
    ledger.claim(arguments, "keep")  # The pipeline holds them in any case.
    with ExitStack() as stack:
        stack.enter_context(opened(ledger))
        if everywhere:
            stack.enter_context(_managed_operators())
            stack.enter_context(ledger.saving("keep"))
        outputs = forward(*arguments)
    ledger.close(outputs)
    return outputs


@contextmanager
def _managed_operators() -> Iterator[None]:
    plain = {name: getattr(ops, name) for name in _ELEMENTWISE}
    vars(ops).update({name: _managed(functools.partial(_elementwise, True), call) for name, call in plain.items()})
    try:
        yield
    finally:
        vars(ops).update(plain)


def _sublayer(kind: str, modules: list[nn.Module], ledger: SavedTensorManager, call: Call, *arguments: Any) -> Any:
    ledger.next_sublayer()
    policy = ledger.memory.policy(kind)
    if policy != "recompute":
        with ledger.saving(policy):
            return call(*arguments)
    ledger.allow_rounding(arguments)
    ledger.claim(arguments, ledger.memory.stored("residuals" if kind != "vision" else kind))
    return ledger.recompute(call, arguments, results=False, quiet=modules)


def _around_vision_blocks(ledger: SavedTensorManager, call: Call, *arguments: Any) -> Any:
    with ledger.saving(ledger.memory.stored("vision")):
        return call(*arguments)


def _elementwise(roundable: bool, ledger: SavedTensorManager, call: Call, *arguments: Any) -> Any:
    """The arguments belong to the sublayer, and the results and all between them to ``elementwise``."""
    policy = ledger.memory.policy("elementwise")
    ledger.claim(arguments)
    if roundable:
        ledger.allow_rounding(arguments)
    if policy == "recompute":
        return ledger.recompute(call, arguments, results=True, copy_weights=roundable)
    with ledger.saving(policy):
        results = call(*arguments)
    ledger.claim(results, policy)
    if roundable:
        ledger.allow_rounding(results)
    return results


def _product(ledger: SavedTensorManager, call: Call, x: torch.Tensor) -> Any:
    ledger.allow_rounding(x)
    ledger.allow_rounding(y := call(x))
    return y


def _local_dispatch(_: SavedTensorManager, spread: Call, *arguments: Any) -> Any:
    return derived("dispatch", spread(*arguments), spread, *arguments)


def _choose_once(choose: Call, scores: torch.Tensor) -> Any:
    return once(lambda: choose(scores))
