"""Configs of parallel layouts, and their comparison with one process."""

import contextlib
import functools
import math
import random

from k3train import load_config
from k3train.checkpoint.manager import CheckpointManager
from k3train.config.parallel_checks import check_layout
from k3train.errors import InputError
from k3train.rundir import RunDir
from k3train.rundir.lease import attempt_folder
from k3train.rundir.reporter import RankReporter
from tests.support.numerics import error

# Wide initial weights and a few large steps leave no term of the model too small to show a mistake.
# Both kinds of clipping are active.
SETTINGS = [
    "model.num_hidden_layers=5",
    "model.attn_res_block_size=2",
    "model.num_nextn_predict_layers=1",
    "model.initializer_range=0.1",
    "data.seq_len=32",
    "train.global_batch=4",
    "optim.lr=0.01",
    "optim.schedule=constant",
    "optim.qk_clip=0.8",
    "optim.clip_grad_norm=0.5",
]
# A KDA layer with a dense MLP and an MLA layer with experts, each an AttnRes block. The MTP layer has experts too.
TWO_LAYERS = (
    "model.num_hidden_layers=2",
    "model.attn_res_block_size=1",
    "model.vision.num_hidden_layers=1",
    "run.seed=2",  # With so few heads, not every seed has one that QK-Clip acts on in the observed step.
)
VARIANTS = [
    "dp=4 replicas=2 ep=2",
    "dp=2 tp=2 ep=4 balanced_experts=true",
    "cp=2 context_attention=latent",
    "pp=2 virtual_stages=2 dp=2 sharding=zero1",
    "pp=2 stage_layers=[1,4] schedule=zero_bubble",
    "pp=2 virtual_stages=2 schedule=zero_bubble dp=2 ep=2 balanced_experts=true sharding=zero3",
    "dp=2 cp=2 ep=4 ranks_per_node=2 balanced_experts=true",
]
OVERLAPPED = [
    "schedule=overlapped dp=2 ep=2 sharding=zero3",
    "schedule=overlapped pp=2 virtual_stages=2 tp=2 ep=2 balanced_experts=true sharding=zero1",
    "schedule=overlapped pp=2 dp=2 ep=2",
    "schedule=overlapped cp=2 context_attention=latent ep=2",
    "schedule=overlapped pp=2 cp=2 dp=2 ep=4 balanced_experts=true sharding=zero3",
    "schedule=overlapped pp=4",
    "schedule=overlapped dp=2 tp=2 ep=4 ranks_per_node=2 balanced_experts=true",
]


@functools.cache
def random_layout(seed):
    generator = random.Random(seed)
    choices = {
        **{axis: [1, 2, 4] for axis in ("dp", "tp", "cp", "ep")},
        "pp": [1, 2, 3],
        "virtual_stages": [1, 2],
        "replicas": [1, 2],
        "sharding": ["zero1", "zero2", "zero3"],
        "schedule": ["1f1b", "zero_bubble"],
        "context_attention": ["auto", "latent"],
        "balanced_experts": ["true", "false"],
    }
    while True:
        drawn = {key: generator.choice(values) for key, values in choices.items()}
        layout = " ".join(f"{key}={value}" for key, value in drawn.items())
        if 2 < math.prod(drawn[axis] for axis in ("dp", "tp", "cp", "pp")) <= 8:
            with contextlib.suppress(InputError):
                check_layout(configured("builtin:colours", layout))
                return layout


def configured(data, layout="", *more):
    parallel = [f"parallel.{setting}" for setting in layout.split()]
    return load_config("tiny-vision", [*SETTINGS, f"data.sources=[{data}]", *parallel, *more])


def has_pipeline(layout):
    return configured("builtin:colours", layout).parallel.pp > 1


def save(module, folder):
    run = RunDir(folder)
    attempt_folder(run, 1).mkdir(parents=True, exist_ok=True)
    config = module.config.replace(checkpoint={"keep": 9})
    CheckpointManager(
        config, RankReporter(run, 1), module.mesh.device, module.checkpoint_shards, module.state_dict
    ).finish(module.step)


def beyond(actual, expected, limit):
    assert actual.keys() == expected.keys()
    errors = {name: error(actual[name], tensor) for name, tensor in expected.items()}
    return {name: value for name, value in errors.items() if not value <= limit}
