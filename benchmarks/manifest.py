"""a checkpoint's planning, manifest and verification, with the full model's entries for 512 to 4,096 ranks"""

from __future__ import annotations

import functools
import json
import os
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.measure import report
from k3train import load_config
from k3train.checkpoint.coordination import StoreGather
from k3train.checkpoint.dcp import plan_reads
from k3train.checkpoint.index import RankShardSpec, build_index, shards_to_save
from k3train.checkpoint.reader import CheckpointMetadata, CheckpointReader
from k3train.checkpoint.shards import blank_header, shard_name
from k3train.checkpoint.store.tiers import INDEX, MANIFEST, STATE, Checkpoint, file_entry
from k3train.config import Config
from k3train.config.parallel_checks import fit_to_ranks
from k3train.config.parameters import parameter_specs
from k3train.config.pipeline_split import stage_layers
from k3train.model.k3 import K3
from k3train.model.shard import TensorShard
from k3train.parallel.mesh import Mesh
from k3train.parallel.sharding import placements_of, slices_of
from k3train.storage import locate

_SIZES = (512, 1024, 2048, 4096)
_LAYOUT = [
    "parallel.tp=4",
    "parallel.pp=8",
    "parallel.ep=64",
    "parallel.virtual_stages=1",
    "parallel.stage_layers=null",
]


@functools.cache
def _blank(shape: tuple[int, ...]) -> torch.Tensor:
    return torch.empty(shape, device="meta")


def shards_by_rank(config: Config, ranks: int) -> Iterator[dict[str, TensorShard]]:
    """Yields each rank's weights, router biases and optimizer state, as the real model is sharded, without memory."""
    config = fit_to_ranks(config, ranks, "the benchmark")
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        mesh = Mesh(config.parallel, torch.device("cpu"))
        stages = [_stage(config, layers, mesh) for layers in stage_layers(config)]
    finally:
        dist.destroy_process_group()
    for families, biases in stages:
        for rank in range(ranks // len(stages)):
            shards = {name: TensorShard.whole(bias, primary=rank == 0) for name, bias in biases.items()}
            for names, by_rank in families:
                shards |= dict.fromkeys(names, by_rank[rank])
            yield shards


def _stage(
    config: Config, layers: range, mesh: Mesh
) -> tuple[list[tuple[list[str], list[TensorShard]]], dict[str, torch.Tensor]]:
    """Returns a pipeline stage's tensor families, each as (names, every rank's shard), and its router biases."""
    with torch.device("meta"):
        model = K3(config.model, layers)
    names = defaultdict(list)
    specs = parameter_specs(config.model)
    for name, _ in model.named_parameters():
        spec = specs[name]
        state = ["momentum"] if spec.muon_blocks else ["mean", "square"]
        names[spec.shape, placements_of(spec, mesh)] += [
            f"model/{name}",
            *(f"optimizer/{kind}/{name}" for kind in state),
        ]
    families = []
    for (shape, placements), family in names.items():
        shards = []
        first_holder = dict[str, int]()
        for rank, bounds in enumerate(slices_of(shape, placements, mesh).tolist()):
            data = _blank(tuple(stop - start for start, stop in bounds))
            offset = tuple(start for start, _ in bounds)
            shards.append(TensorShard(data, shape, offset, first_holder.setdefault(str(bounds), rank) == rank))
        families.append((family, shards))
    return families, {f"model/{name}": bias for name, bias in model.named_buffers()}


def _post_and_collect(entries: list[dict[str, Any]]) -> None:
    """Gathers a save's receipts through a real store on loopback. One process plays every rank and the server."""
    listener = socket.create_server(("127.0.0.1", 0))
    store = dist.TCPStore(*listener.getsockname(), is_master=True, master_listen_fd=listener.detach())
    dist.init_process_group("fake", store=store, rank=0, world_size=len(entries))
    try:
        with mock.patch.object(dist, "get_rank", iter(range(len(entries))).__next__):
            for rank, entry in enumerate(entries):
                StoreGather("shared", 1).post({"node": f"node{rank // 8}", "entry": entry, "frees_snapshot": False})
        assert len(StoreGather("shared", 1).collect()) == len(entries)
    finally:
        dist.destroy_process_group()


def measure(config: Config, ranks: int, folder: Path) -> tuple[dict[str, float], dict[str, float]]:
    """Returns CPU seconds and sizes. The shard files have their real headers and sizes, and are otherwise sparse."""
    times: dict[str, float] = {}

    def timed(name: str, work: Callable[[], object], rounds: int = 3) -> None:
        for _ in range(rounds):
            began = time.process_time()
            work()
            times[name] = min(time.process_time() - began, times.get(name, float("inf")))

    folder.mkdir()
    checkpoint = Checkpoint(locate(folder), 1)
    rank_specs = []
    files = {}
    twins = {}  # Shard files with the same header are hard links to the first.
    entries = 0
    for rank, shards in enumerate(shards_by_rank(config, ranks)):
        written = shards_to_save(shards)
        name = shard_name(rank)
        rank_spec = RankShardSpec.of(written)
        entries += len(written)
        twin = twins.setdefault(
            (rank_spec.digest, str([bounds[len(bounds) // 2 :] for bounds in rank_spec.slices])), name
        )
        if twin == name:
            header, specs = blank_header({key: shard.data for key, shard in written.items()})
            files[name] = file_entry(len(header) + sum(spec.nbytes for spec in specs.values()), header)
            (folder / name).write_bytes(header)
            os.truncate(folder / name, files[name]["size"])
        else:
            files[name] = files[twin]
            rank_spec = replace(rank_spec, families=None)
            os.link(folder / twin, folder / name)
        rank_specs.append(rank_spec)
        if rank == ranks // 2:
            own = shards
    index = build_index(rank_specs)

    def commit() -> None:
        for name, data in ((INDEX, index), (STATE, b"{}")):
            (checkpoint.folder / name).write_bytes(data)
            files[name] = file_entry(len(data), data)
        checkpoint.commit(files, 1)

    def verify() -> None:
        reader = CheckpointReader(checkpoint)
        for name in checkpoint.shard_names():
            reader.with_shard_file(name, lambda _: None)

    timed("a rank describes its shards, at a start", lambda: RankShardSpec.of(shards_to_save(own)))
    timed("rank 0 builds the index, at a start", lambda: build_index(rank_specs))
    timed("all ranks report to rank 0, at a save", lambda: _post_and_collect(list(files.values())))
    timed("rank 0 writes the index and the manifest, at a save", commit)
    timed("rank 0 checks every file's size, before it prunes", checkpoint.has_all_files)
    timed("one process verifies every header by the manifest", verify, rounds=1)
    timed("rank 0 reads and checks the records, at a resume", lambda: CheckpointMetadata.read(checkpoint))
    saved = CheckpointMetadata.read(checkpoint).index
    other = next(shards_by_rank(config, _SIZES[0]))
    timed("a rank plans its reads, in the same layout", lambda: plan_reads(saved, own))
    timed(f"a rank plans its reads, as one of {_SIZES[0]}", lambda: plan_reads(saved, other))
    assert checkpoint.has_all_files()
    sent = sum(len(json.dumps([rank_spec.digest, rank_spec.slices, rank_spec.families])) for rank_spec in rank_specs)
    return times, {
        "entries, in millions": entries / 1e6,
        "TB of state": sum(entry["size"] for entry in files.values()) / 1e12,
        "MB that rank 0 gathers, at a start": sent / 1e6,
        "MB of index": len(index) / 1e6,
        "MB of manifest": (folder / MANIFEST).stat().st_size / 1e6,
    }


def main(folder: Path) -> None:
    config = load_config("k3-pretrain", [*_LAYOUT, "data.sources=[unread]"])
    times, sizes = zip(*(measure(config, ranks, folder / str(ranks)) for ranks in _SIZES), strict=True)
    report("ranks", "".join(f"{ranks:>8}" for ranks in _SIZES))
    for name in sizes[0]:
        report(name, "".join(f"{each[name]:8.2f}" for each in sizes))
    report("CPU ms, and the last over the first", "", f"{_SIZES[-1] // _SIZES[0]}, which is linear")
    for name in times[0]:
        row = "".join(f"{1000 * each[name]:8.1f}" for each in times)
        report(name, f"{row}{times[-1][name] / times[0][name]:8.1f}")
