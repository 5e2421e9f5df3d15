"""A small job, rehearsed and really run."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import torch

from k3train import load_config
from k3train.kernels.registry import ops
from k3train.orchestrator.lm_module import LMTrainModule
from k3train.planner.dry_run import measuring, stubs
from k3train.planner.dry_run.job import rehearse_job
from k3train.planner.dry_run.options import TRAINER, DryRunOptions
from k3train.planner.dry_run.routing import route_evenly

SMALL = ["model.num_hidden_layers=4", "model.attn_res_block_size=2", "data.seq_len=32"]
MEDIA_SHARE = 0.25


def configured(layout, recipe="tiny"):
    words = [word if "." in word.partition("=")[0] else f"parallel.{word}" for word in layout.split()]
    return load_config(recipe, list({word.partition("=")[0]: word for word in SMALL + words}.values()))


def options(config, **changes):
    plain = {"gpu": False, "forms": "torch", "imbalance": 1.0, "borrowed": None, "media_share": MEDIA_SHARE}
    return DryRunOptions(**plain | {"pipeline_ranks": tuple(range(config.parallel.pp)), "processes": 2} | changes)


def _rehearse(config, plant, changes):
    os.environ["TRITON_INTERPRET"] = "0"
    if plant:
        plant()
    return rehearse_job(config, options(config, **changes), lambda line: None)


def rehearsed(config, plant=None, **changes):
    """In a fork of the server that has torch loaded."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_rehearse, config, plant, changes).result()


def measured_on_even_data(config, kind=TRAINER):
    """Real tensors and real transfers, with the rows and the routing that a rehearsal assumes."""
    choose = ops.choose_experts

    def in_turn(*arguments):
        ids = choose(*arguments)
        return ids.copy_(torch.arange(ids.numel()).view_as(ids) % config.model.num_experts)

    def open_rows(module, *_):
        rows = config.train.global_batch // module.mesh.dp.size
        module.loader = stubs.StubLoader(config, rows, config.data.seq_len, MEDIA_SHARE)

    route_evenly(options(config))
    ops.choose_experts = in_turn
    LMTrainModule._open_data = open_rows
    LMTrainModule.close = lambda _: None
    return measuring.measure_step(config, kind=kind)
