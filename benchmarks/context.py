"""long sequences under context parallelism"""

from __future__ import annotations

from pathlib import Path

import torch

from benchmarks.measure import added_memory, report, seconds
from k3train import load_config
from k3train.config import Config
from k3train.kernels.documents import Documents
from k3train.parallel.context.kda import StateScan
from k3train.parallel.context.segments import SplitDocuments
from k3train.parallel.mesh import Mesh
from tests.support.activations import saved_bytes
from tests.support.numerics import new_model
from tests.support.ranks import on_ranks

_MILLION = 1 << 20


def million_tokens() -> tuple[float, int, int]:
    """Returns the seconds, added memory and bytes sent for both passes of a KDA layer on one of four ranks."""
    cpu = torch.device("cpu")
    mesh = Mesh(load_config("tiny", ["parallel.cp=4"]).parallel, cpu)
    layer = new_model("model.hidden_size=32", "model.kda_num_heads=2").layers["0"].self_attn
    layer.core.recurrence = StateScan(mesh.cp)
    x = torch.randn(1, _MILLION // 4, 32, requires_grad=True)
    documents = SplitDocuments(Documents.from_cu_seqlens(None, 1, _MILLION, cpu), mesh.cp)
    times = []
    memory = added_memory(lambda: times.append(seconds(lambda: layer(x, documents).square().sum().backward())))
    assert x.grad is not None and x.grad.isfinite().all() and x.grad.any()
    return times[0], memory, mesh.cp.sent_bytes


def activations(config: Config) -> int:
    return int(saved_bytes(config)[0])


def main(_: Path) -> None:
    took, memory, sent = map(max, zip(*on_ranks(4, million_tokens), strict=True))
    report(
        "a KDA layer 32 wide, 1,048,576 tokens, cp=4, both passes",
        f"{took:.0f} s; a rank adds {memory / 1e9:.1f} GB and sends {sent / 1e3:.0f} kB",
    )
    sizes = {}
    for cp in (1, 2, 4, 8):
        config = load_config("tiny", ["data.seq_len=8192", "train.global_batch=1", f"parallel.cp={cp}"])
        sizes[cp] = max(on_ranks(cp, activations, config))
        report(
            f"activations of tiny at 8,192 tokens on a rank, cp={cp}",
            f"{sizes[cp] / 1e6:.0f} MB, {cp * sizes[cp] / sizes[1]:.2f}/cp of one rank's",
        )
