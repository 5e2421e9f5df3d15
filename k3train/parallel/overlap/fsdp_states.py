"""Lets a forward pass and a backward pass be under way in one FSDP module at once, by FSDP2's private state.

FSDP records on each unit whether it is in a forward or a backward pass, and takes a forward pass through a unit that is
in a backward pass for a recomputation. Here the two threads of `turns.py` each get a record of their own.
"""

from __future__ import annotations

import functools
from typing import Any

from torch.distributed.fsdp import FSDPModule

from k3train.parallel.fsdp import parameter_groups
from k3train.parallel.overlap.turns import in_second_thread

_USING_WEIGHTS = ("FORWARD", "PRE_BACKWARD")  # The names of FSDP's training states between a pass's entry and exit.


class _PerThread:
    """An attribute that has one value for the first thread and one for the second, in a list under its name."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, owner: Any, _: Any = None) -> Any:
        return vars(owner)[self._name][in_second_thread()]

    def __set__(self, owner: Any, value: Any) -> None:
        vars(owner)[self._name][in_second_thread()] = value


@functools.cache
def _class_with_per_thread(base: Any, name: str) -> type:
    return type(base.__name__, (base,), {name: _PerThread(name)})


def _make_per_thread(owner: Any, name: str) -> None:
    vars(owner)[name] = [vars(owner)[name]] * 2
    owner.__class__ = _class_with_per_thread(owner.__class__, name)


def _keep_weights_in_use(group: Any) -> None:
    """Stops one pass from freeing a group's weights while the other is inside it. That one frees them on leaving."""
    reshard = group.reshard

    def reshard_unless_in_use() -> None:
        other_state = vars(group)["_training_state"][not in_second_thread()]
        if other_state.name not in _USING_WEIGHTS:
            reshard()

    group.reshard = reshard_unless_in_use


def separate_states(root: Any) -> None:
    """Gives each thread its own training state in every FSDP unit of `root`. Call it before the first pass."""
    _make_per_thread(root._get_fsdp_state()._state_ctx, "iter_forward_root")
    for unit in root.modules():
        if isinstance(unit, FSDPModule):
            _make_per_thread(unit._get_fsdp_state(), "_training_state")
            for group in parameter_groups(unit):
                _make_per_thread(group, "_training_state")
                _keep_weights_in_use(group)
