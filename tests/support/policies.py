"""Helpers for small RL runs, on a model whose turns are short and of uneven length."""

import torch

from k3train import load_config, save_model
from k3train.data.tokenizer import END_OF_MESSAGE, load_tokenizer
from k3train.parallel.mesh import Mesh
from k3train.posttrain.rl.train_module import RLTrainModule
from k3train.rundir import RunDir
from k3train.rundir.reporter import RankReporter
from tests.support.numerics import new_model


def talk(*settings):
    """Returns an entry of ``rl.tasks`` for the `Talk` environment, as YAML."""
    return "{" + ", ".join(["environment: 'tests.support.worlds:Talk'", *settings]) + "}"


def save_terse_model(folder, *overrides, seed=0):
    """Saves a random model in which about one token in six ends the message."""
    model = new_model("model.num_hidden_layers=2", "model.attn_res_block_size=1", *overrides, seed=seed)
    with torch.no_grad():
        model.embed_tokens.weight[:, 0] = 0.1
        model.lm_head.weight[load_tokenizer("bytes").special[END_OF_MESSAGE], 0] = 1.0
    save_model(model, folder)
    return folder


def talking(run, model, *overrides):
    """Returns the config of a four-step RL run of `model` in the `Talk` environment."""
    settings = [f"run.dir={run}", f"model.pretrained={model}", "rl.tokenizer=bytes", f"rl.tasks=[{talk()}]"]
    settings += ["rl.prompts=3", "rl.answers=4", "rl.pause_share=0.5", "rl.max_new_tokens=24", "data.seq_len=384"]
    settings += ["train.steps=4", "train.micro_batch=2", "train.eval_sequences=0", "optim.warmup_steps=0"]
    return load_config("tiny-rl", [*settings, "optim.lr=4e-3", "mlflow.enabled=false", *overrides])


def new_rl_module(config):
    """Returns a started `RLTrainModule` on this rank."""
    run = RunDir(config.run.dir)
    run.create()
    module = RLTrainModule(config, Mesh(config.parallel, torch.device("cpu")), RankReporter(run, 1))
    module.start()
    return module
