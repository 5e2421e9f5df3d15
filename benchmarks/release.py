"""the memory that import and export add to a process, beside the largest file of the export"""

from __future__ import annotations

from pathlib import Path

import torch

from benchmarks.measure import added_memory, report
from k3train import load_config
from k3train.checkpoint.export import Export
from k3train.checkpoint.store.catalog import choose
from k3train.config import Config
from k3train.config.flops import parameters
from k3train.orchestrator.init_weights import fill_first_weights
from k3train.parallel.mesh import Mesh
from k3train.parallel.parallelize import ParallelModel
from k3train.storage import locate
from tests.support.ranks import on_ranks
from tests.support.training import run_loop


def exporting(run: str, out: Path, packed: bool) -> int:
    """Returns the memory that an export adds. A tiny export goes first, to load the libraries' code."""
    Export(choose(f"{out.parent}/tiny", None), packed=packed).write(locate(f"{out}-tiny"))
    return added_memory(lambda: Export(choose(run, None), packed=packed).write(locate(out)))


def importing(config: Config, tiny: Config) -> int:
    """Returns the memory that an import adds to a rank, beyond its own shards."""
    mesh = Mesh(config.parallel, torch.device("cpu"))
    fill_first_weights(ParallelModel(tiny, mesh))
    model = ParallelModel(config, mesh)
    for shard in model.weights.values():
        shard.data.zero_()
    return added_memory(lambda: fill_first_weights(model))


def main(folder: Path) -> None:
    run_loop(load_config("tiny", ["train.steps=1", f"run.dir={folder}/tiny"]))
    for layers in (2, 17):
        sizes = ["model.preset=small", f"model.num_hidden_layers={layers}", "model.num_experts=128"]
        brief = [
            "train.steps=1",
            "train.global_batch=1",
            "data.seq_len=16",
            "train.eval_sequences=0",
            "optim.newton_schulz_steps=1",
        ]
        config = load_config("tiny", [*sizes, *brief, "model.moe_intermediate_size=128", f"run.dir={folder}/{layers}"])
        run_loop(config)
        for packed in (False, True):
            out = folder / f"{layers}-{packed}"
            written = on_ranks(1, exporting, config.run.dir, out, packed)[0]
            configs = (load_config("tiny", [f"model.pretrained={f}", "parallel.dp=2"]) for f in (out, f"{out}-tiny"))
            read = max(on_ranks(2, importing, *configs))
            largest = max(file.stat().st_size for file in out.iterdir())
            what = f"{parameters(config.model).total / 1e6:.0f}M parameters, {'MXFP4' if packed else 'float32'}"
            report(
                what, f"export {written / 1e6:.0f} MB, import {read / 1e6:.0f} MB", f"one file, {largest / 1e6:.0f} MB"
            )
