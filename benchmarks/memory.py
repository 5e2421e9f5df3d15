"""each memory policy on small: the activations kept on the device, the time of both passes, and the gradient"""

from __future__ import annotations

from pathlib import Path

import torch

from benchmarks.measure import report, side_by_side
from k3train import load_config
from k3train.config import Config
from tests.support.activations import saved_bytes, with_memory
from tests.support.ranks import on_ranks

_POLICIES = [
    "dispatch=keep",
    "dispatch=recompute",
    "elementwise=recompute",
    "kda=recompute mla=recompute",
    "feed_forward=recompute experts=recompute",
    "residuals=recompute",
    "activations=fp8",
    "activations=offload",
    "activations=fp8 elementwise=recompute kda=recompute mla=recompute",
    "activations=fp8_offload elementwise=recompute",
]


def measure(config: Config) -> None:
    devices, hosts, modules = zip(*(saved_bytes(with_memory(config, p)) for p in _POLICIES), strict=True)
    times = side_by_side(*(module.forward_backward for module in modules), rounds=2)
    exact = modules[0].model.gradients()
    length = torch.stack([gradient.norm() for gradient in exact.values()]).norm()
    for policies, device, host, took, module in zip(_POLICIES, devices, hosts, times, modules, strict=True):
        ours = module.model.gradients()
        error = torch.stack([(ours[name] - gradient).norm() for name, gradient in exact.items()]).norm() / length
        figure = f"{device / 1e6:5.1f} MB, {devices[0] / device:5.1f} times less; host {host / 1e6:3.0f} MB;"
        figure += f" time {took / times[0]:.2f}; " + (f"gradient off by {error:.1%}" if error else "same gradient")
        report(policies, figure, "4 times" if policies == _POLICIES[-1] else "")
        module.close()


def main(_: Path) -> None:
    on_ranks(1, measure, load_config("small", ["data.seq_len=512", "train.global_batch=1"]))
