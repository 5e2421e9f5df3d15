"""Callbacks and losses as users write them, some with mistakes."""

import json
from collections import deque
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

import k3train


class HookLog(k3train.Callback):
    """Appends each hook's name and step to a file for each rank."""

    def __init__(self, folder: Path):
        self.folder = folder

    def _note(self, *what):
        with open(self.file, "a") as stream:
            print(json.dumps(what), file=stream)

    def pre_train(self, trainer):
        self.file = self.folder / f"{trainer.rank}.jsonl"
        self._note("pre_train", trainer.step)

    def pre_step(self, trainer):
        self._note("pre_step", trainer.step)

    def pre_optim_step(self, trainer):
        self._note("pre_optim_step", trainer.step, bool(trainer.model.gradients()["lm_head.weight"].any()))

    def post_optim_step(self, trainer, metrics):
        self._note("post_optim_step", trainer.step, "val_loss" in metrics)

    def post_step(self, trainer, metrics):
        self._note("post_step", trainer.step, "val_loss" in metrics)

    def post_record(self, trainer, metrics):
        self._note("post_record", trainer.step)

    def close(self):
        self._note("close")


class RunningLoss(k3train.Callback):
    """Keeps state of the kinds that JSON would change, and records what follows from it."""

    def __init__(self, name: str = "running", decay: float = 0.5):
        self.name = name
        self.decay = decay
        self.state = {"by_step": {}, "total": torch.zeros(()), "mean": np.float64(0), "last": (0, 0.0)}

    def pre_train(self, trainer):
        if trainer.step == 0:  # After a resume, it must be on this rank's device already.
            self.state["total"] = self.state["total"].to(trainer.device)

    def post_step(self, trainer, metrics):
        state = self.state
        assert state["last"] == (trainer.step - 1, state["by_step"].get(trainer.step - 1, 0.0))
        state["by_step"][trainer.step] = metrics["loss"]
        state["last"] = (trainer.step, metrics["loss"])
        state["total"] = self.decay * state["total"] + metrics["loss"]
        state["mean"] = np.mean(list(state["by_step"].values()))
        # The sum over all ranks shows that each has the state.
        metrics[self.name] = trainer.mesh.world.all_reduce(state["total"].clone())
        metrics[f"{self.name}/mean"] = state["mean"]

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class BadMetrics(k3train.Callback):
    def post_step(self, trainer, metrics):
        del metrics["lr"]
        metrics.update({"loss": 0.0, "step": -1, "time": 0, "row": torch.ones(3), "note": "text", 7: 1, "fine": True})


class UnsavableState(k3train.Callback):
    def __init__(self):
        self.window = None

    def post_step(self, trainer, metrics):
        self.window = deque([metrics["loss"]])

    def state_dict(self):
        return {"window": self.window}


class ClampHead(k3train.Callback):
    def post_optim_step(self, trainer, metrics):
        head = trainer.model.weights["lm_head.weight"].data
        metrics["head_max"] = head.clamp_(-0.01, 0.01).max()


class CrossEntropy(k3train.Loss):
    def __call__(self, logits, targets):
        return F.cross_entropy(logits, targets, reduction="none")


class Smoothed(k3train.Loss):
    """Its gradient depends on every column of the logits, and so on every tensor-parallel rank's."""

    def __call__(self, logits, targets):
        losses = F.cross_entropy(logits, targets, reduction="none", label_smoothing=0.3)
        return losses + 0.1 * logits.logsumexp(-1).square(), {"accuracy": logits.argmax(-1) == targets}


class Averaged(k3train.Loss):
    def __call__(self, logits, targets):
        return F.cross_entropy(logits, targets)


class Detached(k3train.Loss):
    def __call__(self, logits, targets):
        return logits.detach().sum(-1)


class TakesAName(k3train.Loss):
    def __call__(self, logits, targets):
        return logits.sum(-1), {"loss": logits.sum(-1)}
