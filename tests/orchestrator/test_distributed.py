"""A rank's choice of GPU, its allocator's settings, and the end of its work."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from k3train import load_config
from k3train.orchestrator.allocator import RESERVED_BYTES, cap_allocator, default_to_expandable_segments
from k3train.orchestrator.devices import gpu_index
from k3train.orchestrator.distributed import leave_together
from k3train.parallel.mesh import Mesh
from tests.support.ranks import on_ranks

CPU = torch.device("cpu")
GIB = 1 << 30


@pytest.mark.parametrize(
    ("variables", "visible", "index"),
    [
        ("", 8, 5),
        ("SLURM_LOCALID=5 SLURM_GPUS_ON_NODE=8 CUDA_VISIBLE_DEVICES=0,1,2,3,4,5,6,7", 8, 5),
        ("SLURM_LOCALID=5 SLURM_GPUS_PER_TASK=1", 1, 0),
        ("SLURM_LOCALID=5 SLURM_GPUS_PER_TASK=1 SLURM_GPU_BIND=none", 8, 5),
        ("SLURM_LOCALID=5 SLURM_NTASKS_PER_GPU=1", 1, 0),
        ("SLURM_LOCALID=5 SLURM_GPU_BIND=verbose,single:1", 1, 0),
        ("SLURM_LOCALID=5 SLURM_GPU_BIND=closest CUDA_VISIBLE_DEVICES=4,5,6,7", 4, 1),
        ("SLURM_LOCALID=5 SLURM_TRES_BIND=gres/gpu:map_gpu:0,1,2,3,4,5,6,7", 1, 0),
        ("SLURM_LOCALID=5 SLURM_TRES_PER_TASK=cpu=8,gres/gpu=1", 1, 0),
        ("SLURM_LOCALID=5 SLURM_GPUS_ON_NODE=8 CUDA_VISIBLE_DEVICES=5", 1, 0),
        ("K3_SHARE_GPU=1", 1, 0),
        ("K3_SHARE_GPU=1", 2, 1),
    ],
)
def test_the_gpu_of_local_rank_5(variables, visible, index):
    assert gpu_index(5, visible, dict(word.split("=", 1) for word in variables.split())) == index


@pytest.mark.parametrize(
    ("variables", "visible"),
    [
        ("", 1),
        ("K3_SHARE_GPU=1", 0),
        ("SLURM_LOCALID=3 SLURM_GPUS_PER_TASK=1", 0),
        ("SLURM_LOCALID=3 SLURM_GPUS_ON_NODE=4 CUDA_VISIBLE_DEVICES=0,1,2,3", 1),
        ("SLURM_LOCALID=3 SLURM_GPUS_ON_NODE=1 CUDA_VISIBLE_DEVICES=0", 1),
        ("SLURM_LOCALID=3 SLURM_GPU_BIND=closest CUDA_VISIBLE_DEVICES=0,1,2,3", 3),
        ("SLURM_LOCALID=3 SLURM_TRES_BIND=gres/gpu:none", 3),
        ("SLURM_LOCALID=3 SLURM_TRES_PER_TASK=cpu=8", 3),
        ("SLURM_LOCALID=0 SLURM_GPUS_PER_TASK=4", 1),  # Four ranks within one task.
    ],
)
def test_local_rank_3_does_not_take_another_ranks_gpu_when_its_own_is_missing(variables, visible):
    assert gpu_index(3, visible, dict(word.split("=", 1) for word in variables.split())) >= visible


@pytest.mark.parametrize("own", [{}, {"PYTORCH_ALLOC_CONF": "backend:native"}, {"PYTORCH_CUDA_ALLOC_CONF": ""}])
def test_segments_expand_unless_the_user_configured_the_allocator(own, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(own))
    default_to_expandable_segments()
    assert os.environ == (own or {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})


def limits_on_gpus_of_80_gib():
    """Ranks 0 and 1 have the same GPU. Only the driver's answers are made up."""
    mesh = Mesh(load_config("tiny", ["parallel.dp=3"]).parallel, CPU)
    limits = []
    torch.cuda.synchronize = lambda device: None
    torch.cuda.memory_reserved = lambda device: GIB
    torch.cuda.mem_get_info = lambda device: (70 * GIB, 80 * GIB)
    torch.cuda.get_device_properties = lambda device: SimpleNamespace(uuid=mesh.world.rank // 2)
    torch.cuda.set_per_process_memory_fraction = lambda fraction, device: limits.append(fraction * 80 * GIB)
    cap_allocator(mesh)
    os.environ["K3_SHARE_GPU"] = "1"
    cap_allocator(mesh)
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "per_process_memory_fraction:0.5"
    cap_allocator(mesh)
    torch.cuda.mem_get_info = lambda device: (GIB // 2, 80 * GIB)
    with pytest.raises(torch.OutOfMemoryError, match=r"0\.5 of 80\.0 GiB free"):
        cap_allocator(mesh)
    return limits


def test_torch_is_limited_to_its_share_of_the_free_memory():
    alone = pytest.approx(71 * GIB - RESERVED_BYTES)
    half = pytest.approx(36 * GIB - RESERVED_BYTES)
    assert on_ranks(3, limits_on_gpus_of_80_gib) == [[alone, half], [alone, half], [alone, alone]]


class SlowToHear:
    """A store whose waits return only once `heard` is set."""

    def __init__(self, store):
        self.add = store.add
        self.set = store.set
        self.heard = threading.Event()
        self._store = store

    def wait(self, keys):
        self._store.wait(keys)
        assert self.heard.wait(60)


def test_no_rank_leaves_before_all_have_finished_and_rank_0_leaves_last():
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    slow = SlowToHear(dist.TCPStore("127.0.0.1", server.port))
    with ThreadPoolExecutor(3) as pool:
        first = pool.submit(leave_together, CPU, server, 0, 3)
        second = pool.submit(leave_together, CPU, dist.TCPStore("127.0.0.1", server.port), 1, 3)
        assert not wait([first, second], 0.2).done
        third = pool.submit(leave_together, CPU, slow, 2, 3)
        second.result(60)
        assert not wait([first], 0.2).done
        slow.heard.set()
        third.result(60)
        first.result(60)
