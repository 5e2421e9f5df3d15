"""Ranks on a CPU that choose kernels as if on a GPU, among stand-ins whose faults and times the test dictates."""

import importlib
import sys
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch
import torch.distributed as dist

from k3train.config.parallel_checks import world_size
from k3train.errors import K3Error
from k3train.kernels import autoselect
from k3train.kernels.launch_settings import ALTERNATIVES, DEFAULTS, kernel_of
from k3train.kernels.registry import OPERATORS, load_backend
from k3train.orchestrator import kernel_candidates, kernel_selection
from k3train.orchestrator.trainer import Trainer
from k3train.parallel.mesh import Mesh
from k3train.rundir import RunDir
from k3train.rundir.lease import Lease
from tests.support.ranks import on_ranks
from tests.support.training import StoppingLink


def _scaled(y, forward, backward):
    return y.detach() * forward + (y - y.detach()) * backward


def _raise(y):
    raise RuntimeError("out of shared memory")


# What a stand-in does to the PyTorch form's first result.
FLAWS = {
    "rounding": lambda y: _scaled(y, 1.0001, 1),
    "output": lambda y: _scaled(y, 1.1, 1),
    "gradient": lambda y: _scaled(y, 1, 1.1),
    "nan": lambda y: _scaled(y, 1, 1) + torch.where(torch.arange(y.numel()).view(y.shape) == 5, torch.nan, 0),
    "shape": lambda y: y[..., :-1],
    "raises": _raise,
    "random": lambda y: y + 0 * torch.rand(()),
    "other ids": lambda y: y.flip(1),
}


@dataclass
class Machine:
    """Keys are "backend operator", with " on RANK" for one rank only. A PyTorch form takes 2 s, and the others 3 s."""

    seconds: dict = field(default_factory=dict)
    flaws: dict = field(default_factory=dict)
    missing: tuple = ()
    libraries: tuple = ("fla",)  # The libraries that are installed, unless they are `missing`.
    name: str = "Test GPU"

    def install(self):
        """For good, so only in a process of its own."""
        rank = dist.get_rank()
        clock = SimpleNamespace(now=0.0)

        def look_up(table, key, default):
            return table.get(f"{key} on {rank}", table.get(key, default))

        def stand_in(backend, operator, function):
            def call(*arguments, launch=DEFAULTS):
                alternatives = [
                    n for n, each in ALTERNATIVES.get(operator, {}).items() if launch.get(kernel_of(n)) is each
                ]
                key = f"{'+'.join([backend, *alternatives])} {operator}"
                flaw = FLAWS.get(look_up(self.flaws, key, None), lambda y: y)
                clock.now += look_up(self.seconds, key, 2 if backend == "torch" else 3)
                result = function(*arguments)
                return (flaw(result[0]), *result[1:]) if isinstance(result, tuple) else flaw(result)

            return call

        real = {operator: load_backend(operator, "torch") for operator in OPERATORS}
        made = {}
        for operator, (module, _) in OPERATORS.items():
            for backend in kernel_candidates.backends_of(operator):
                name = f"k3train.kernels.{'reference' if backend == 'torch' else backend}.{module}"
                whole = vars(importlib.import_module(f"k3train.kernels.reference.{module}"))
                functions = {n: stand_in(backend, operator, f) for n, f in real[operator].items()}
                if self._lacks(backend, rank):
                    made[name] = None  # Importing it raises.
                else:
                    vars(made.setdefault(name, SimpleNamespace(**whole))).update(functions)
        sys.modules.update(made)
        autoselect.time = SimpleNamespace(perf_counter=lambda: clock.now)
        kernel_candidates.why_unavailable = lambda backend, on_cpu: (
            "it is not installed" if self._lacks(backend, rank) else None
        )
        kernel_candidates._SHORTEST_TUNED = 1
        kernel_selection.tries_backends = lambda device: True
        kernel_selection.check_backend = lambda config, on_cpu: None
        kernel_selection.device_name = lambda device: self.name

    def _lacks(self, backend, rank):
        exists = backend in ("torch", "triton", *self.libraries)
        return not exists or backend in self.missing or f"{backend} on {rank}" in self.missing


class _Link(StoppingLink):
    def set_deadline(self, thread, activity, seconds):
        vars(self).setdefault("expected", {})[activity] = seconds


def _attempt(config, number, machine, stop_after):
    machine.install()
    link = _Link(RunDir(config.run.dir), number)
    try:
        link.loop = Trainer(config, Mesh(config.parallel, torch.device("cpu")), link)
        link.stop_after = stop_after
        status = link.loop.fit()
    except K3Error as error:
        return SimpleNamespace(status=str(error))
    choice = link.loop._kernels.state().get("kernels", {}).get("choice", {})
    own = {operator: backend for operator, backend in choice.items() if backend != "torch"}
    return SimpleNamespace(
        status=status, own=own, expected=link.expected, tried=any("backend of" in a for a in link.expected)
    )


def attempt(config, machine, stop_after=None):
    """What all ranks say alike: the `status`, the operators with a kernel of their `own`, and whether they `tried`."""
    run = RunDir(config.run.dir)
    run.create()
    run.save_config(config)
    lease = Lease(run, lambda _: True, None, 0)
    try:
        first, *others = on_ranks(world_size(config), _attempt, config, lease.number, machine, stop_after)
    finally:
        lease.release("stopped", None)
    assert all((other.status, vars(other).get("own")) == (first.status, vars(first).get("own")) for other in others)
    return first
