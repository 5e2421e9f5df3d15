"""Runs a function on N gloo ranks, forked from a server that has torch loaded already."""

import multiprocessing
import multiprocessing.connection
import os
import pickle
import tempfile
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

from k3train.launch.common.subprocesses import leave
from k3train.orchestrator.lm_module import LMTrainModule
from k3train.parallel.mesh import Mesh

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([__name__, "tests.support.preload"])
HANG_SECONDS = 400


def _join_by_gloo(store, rank, count):
    dist.init_process_group("gloo", store=store, rank=rank, world_size=count)


def _rank(function, arguments, join, rank, count, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    try:
        join(dist.FileStore(f"{folder}/store", count), rank, count)
        Path(folder, f"{rank}.result").write_bytes(pickle.dumps(function(*arguments)))
        dist.barrier(device_ids=[torch.cuda.current_device()] if dist.get_backend() == "nccl" else None)
    except BaseException:
        Path(folder, f"{rank}.error").write_text(traceback.format_exc())
        leave(1)
    leave(0)


def on_ranks(count, function, *arguments, join=_join_by_gloo, seconds=HANG_SECONDS):
    """Each rank's result. `join` is given the store, the rank and their count, and makes the process group."""
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            _CONTEXT.Process(target=_rank, args=(function, arguments, join, rank, count, folder))
            for rank in range(count)
        ]
        for process in processes:
            process.start()
        try:
            while (running := [p.sentinel for p in processes if p.exitcode is None]) and not any(
                p.exitcode for p in processes
            ):
                assert multiprocessing.connection.wait(running, seconds), "the ranks hang"
        finally:
            for process in processes:
                process.kill()
                process.join()
        errors = sorted(Path(folder).glob("*.error"), key=lambda file: file.stat().st_mtime_ns)
        assert not errors, f"rank {errors[0].stem}: {errors[0].read_text()}"
        assert [process.exitcode for process in processes] == [0] * count
        return [pickle.loads(Path(folder, f"{rank}.result").read_bytes()) for rank in range(count)]


def new_module(config):
    return LMTrainModule(config, Mesh(config.parallel, torch.device("cpu")))


def snapshot(pieces, values=None):
    """Pieces, or `values` in their places, in a form that can leave the rank."""
    tensors = {name: piece.data for name, piece in pieces.items()} if values is None else values
    return {name: (pieces[name].shape, pieces[name].offset, t.detach().numpy().copy()) for name, t in tensors.items()}


def assemble(snapshots):
    """The whole tensors. Ranks that hold the same box must agree bit for bit, and no value may be missing."""
    whole = {}
    seen = {}
    for one in snapshots:
        for name, (shape, offset, values) in one.items():
            values = torch.from_numpy(values)
            box = tuple(slice(start, start + size) for start, size in zip(offset, values.shape, strict=True))
            tensor = whole.setdefault(name, torch.zeros(shape, dtype=values.dtype))
            known = seen.setdefault(name, torch.zeros(shape, dtype=torch.bool))[box]
            assert torch.equal(tensor[box][known], values[known]), f"replicas of {name} differ"
            tensor[box] = values
            known[...] = True
    assert not [name for name, known in seen.items() if not known.all()]
    return whole
