"""Runs a callback from ``train.callbacks``, and keeps its mistakes out of the run's records and checkpoints."""

from __future__ import annotations

import base64
import io
import numbers
from collections import Counter
from typing import Any

import numpy as np
import torch

from k3train.config import Config
from k3train.errors import InputError
from k3train.orchestrator.callbacks.base import Callback, Metrics, TrainerView
from k3train.plugins import build_plugin
from k3train.rundir.metrics_records import RESERVED_KEYS

_STATE_VERSION = 1
# The state lies in a checkpoint's state.json, which every rank and many commands read whole.
_MAX_STATE_BYTES = 4 << 20


class UserCallback(Callback):
    """Wraps a user's callback. It lets only new numbers into a step's metrics, and serializes the callback's state.

    `name` identifies the callback in messages and in checkpoints.
    """

    def __init__(self, name: str, callback: Callback, device: torch.device) -> None:
        self.name = name
        self._callback = callback
        self._device = device
        self._own_keys: set[str] = set()  # The keys that it has added in this step.
        self._rejected_keys: set[object] = set()

    def pre_train(self, trainer: TrainerView) -> None:
        self._callback.pre_train(trainer)

    def pre_step(self, trainer: TrainerView) -> None:
        self._own_keys.clear()
        self._callback.pre_step(trainer)

    def pre_optim_step(self, trainer: TrainerView) -> None:
        self._callback.pre_optim_step(trainer)

    def post_optim_step(self, trainer: TrainerView, metrics: Metrics) -> None:
        edited = dict(metrics)
        self._callback.post_optim_step(trainer, edited)
        self._add_new_numbers(trainer, metrics, edited)

    def post_step(self, trainer: TrainerView, metrics: Metrics) -> None:
        edited = dict(metrics)
        self._callback.post_step(trainer, edited)
        self._add_new_numbers(trainer, metrics, edited)

    def post_record(self, trainer: TrainerView, metrics: Metrics) -> None:
        self._callback.post_record(trainer, dict(metrics))
        if trainer.is_warmup_step:
            self.state_dict()  # State that cannot be saved fails now, and not hours later at the first checkpoint.

    def close(self) -> None:
        self._callback.close()

    def _add_new_numbers(self, trainer: TrainerView, metrics: Metrics, edited: Metrics) -> None:
        """Copies into `metrics` the numbers that the callback has added to its copy of them, `edited`."""
        for key, value in edited.items():
            if key in metrics and metrics[key] is value:
                continue
            number = _as_number(value)
            if key in RESERVED_KEYS or (key in metrics and key not in self._own_keys):
                self._warn_once(trainer, key, "k3train or an earlier callback records a metric of that name")
            elif not isinstance(key, str):
                self._warn_once(trainer, key, "its name is not a string")
            elif number is None:
                self._warn_once(trainer, key, f"it is a {type(value).__name__}, and not one number")
            else:
                metrics[key] = number
                self._own_keys.add(key)

    def _warn_once(self, trainer: TrainerView, key: object, reason: str) -> None:
        if key not in self._rejected_keys:
            self._rejected_keys.add(key)
            trainer.reporter.log(f"warning: the metric {key!r} of {self.name} is not recorded: {reason}")

    def state_dict(self) -> dict[str, Any]:
        """Returns the callback's state as JSON values.

        It is stored in torch's format, since JSON would turn tuples into lists and integer keys into strings.
        """
        state = self._callback.state_dict()
        if isinstance(state, dict) and not state:
            return {}
        buffer = io.BytesIO()
        try:
            torch.save(_without_numpy_scalars(state), buffer)
            # This checks that a resume will be able to load the state.
            torch.load(io.BytesIO(buffer.getvalue()), map_location="cpu", weights_only=True)
        except Exception:
            raise InputError(
                f"the state_dict of {self.name} cannot be saved. It may hold only numbers, strings, tensors and None, "
                "in dicts, lists, tuples and sets."
            ) from None
        if buffer.tell() > _MAX_STATE_BYTES:
            raise InputError(
                f"the state_dict of {self.name} takes {buffer.tell() / 2**20:.1f} MiB, and may take "
                f"{_MAX_STATE_BYTES >> 20}. Keep larger state in a file of its own."
            )
        encoded = base64.b64encode(buffer.getvalue()).decode()
        return {"version": _STATE_VERSION, "torch_save": encoded}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Decodes the state without running code from it. Tensors from rank 0's GPU go to this rank's device."""
        if state["version"] > _STATE_VERSION:
            raise InputError(f"the state of {self.name} was saved by a newer k3train. Upgrade to resume this run.")
        buffer = io.BytesIO(base64.b64decode(state["torch_save"]))
        self._callback.load_state_dict(torch.load(buffer, map_location=self._place, weights_only=True))

    def _place(self, storage: Any, saved_on: str) -> Any:
        """Copies a loaded storage to this rank's device, unless it was saved from the host's memory."""
        if saved_on == "cpu":
            return storage
        return torch.empty(0, dtype=torch.uint8).set_(storage).to(self._device).untyped_storage()


def build_user_callbacks(config: Config, device: torch.device) -> list[UserCallback]:
    """Builds ``train.callbacks``. Each is named by its class, so that its state survives a change to the list."""
    callbacks = []
    uses = Counter[str]()
    for index, plugin in enumerate(config.train.callbacks):
        uses[plugin.class_name] += 1
        count = uses[plugin.class_name]
        name = plugin.class_name if count == 1 else f"{plugin.class_name}#{count}"
        callbacks.append(UserCallback(name, build_plugin(f"train.callbacks.{index}", plugin, Callback), device))
    return callbacks


def _as_number(value: object) -> int | float | None:
    """Returns a scalar of Python, NumPy or torch as a plain number, and None for anything else."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic) and np.prod(value.shape) == 1:
        value = value.item()
    if isinstance(value, numbers.Integral):
        return int(value)
    return float(value) if isinstance(value, numbers.Real) else None


def _without_numpy_scalars(value: Any) -> Any:
    """Replaces NumPy's scalars, such as the result of `np.mean`, by Python's. torch refuses to load them."""
    if isinstance(value, np.generic):
        return value.item()
    if type(value) is dict:
        return {key: _without_numpy_scalars(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_without_numpy_scalars(item) for item in value)
    return value
