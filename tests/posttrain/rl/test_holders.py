import os
from contextlib import closing

import torch

from k3train import Environment, Problem, load_config
from k3train.parallel.mesh import Mesh
from k3train.posttrain.rl.holders import open_environments
from k3train.rundir.experiment import is_operational
from tests.support.ranks import on_ranks


class Variables(Environment):
    """Poses the names of the variables that it sees, of those that begin with OUR_."""

    def __len__(self):
        return 1

    def start(self, index):
        self.state = {}
        return Problem(" ".join(name for name in os.environ if name.startswith("OUR_")))

    def verify(self):
        return 0.0


def _seen_by_an_environment():
    os.environ.update(OUR_KEY="k", OUR_SETTING="s")
    engine = ["rl.engine.urls=http://127.0.0.1:1", "rl.engine.key_variable=OUR_KEY"]
    config = load_config("tiny-rl", [f"rl.tasks=[{{environment: '{__name__}:Variables'}}]", *engine])
    pool, _ = open_environments(config, Mesh(config.parallel, torch.device("cpu")))
    with closing(pool):
        return pool.start(0, 0).result().prompt


def test_an_environment_does_not_get_the_engines_key():
    assert on_ranks(1, _seen_by_an_environment) == ["OUR_SETTING"]


def test_what_an_engine_changes_in_training_belongs_to_the_experiment():
    keys = ["urls", "replicas", "max_staleness", "replay_experts", "max_patches"]
    assert [key for key in keys if is_operational(f"rl.engine.{key}")] == ["urls", "replicas"]
