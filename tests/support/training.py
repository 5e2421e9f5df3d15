"""The real step loop on forked ranks, without the seconds that a launcher needs to load torch."""

import contextlib
import functools
import os
from pathlib import Path

import torch
import torch.distributed as dist

from k3train import load_config
from k3train.api import adopted_config, resumed_config
from k3train.checkpoint.export import MODEL_PREFIX
from k3train.checkpoint.reader import CheckpointReader
from k3train.checkpoint.store.catalog import Catalog
from k3train.checkpoint.store.remote import RemoteTier
from k3train.checkpoint.store.tiers import committed
from k3train.config.parallel_checks import world_size
from k3train.errors import K3Error
from k3train.launch.prepare_run import preparing_start
from k3train.launch.validate import check_run
from k3train.model.safetensors_io import DTYPES
from k3train.model.shard import TensorShard
from k3train.orchestrator.distributed import choose_device, connected_mesh, join
from k3train.orchestrator.trainer import Trainer
from k3train.posttrain.registry import train_module_for
from k3train.rundir import RunDir
from k3train.rundir.experiment import Intent
from k3train.rundir.lease import Lease
from k3train.rundir.reporter import RankReporter
from k3train.storage import locate
from tests.support.commands import QUICK
from tests.support.ranks import HANG_SECONDS, on_ranks


def quick(run, data, *overrides, recipe="tiny"):
    return load_config(recipe, [*QUICK, f"run.dir={run}", f"data.sources=[{data}]", "mlflow.enabled=false", *overrides])


class StoppingLink(RankReporter):
    loop = stop_after = None

    def signalled(self):
        """Only the last rank gets the signal."""
        return dist.get_rank() == dist.get_world_size() - 1 and self.loop.module.step == self.stop_after


def _join(config, store, rank, count):
    join(config, choose_device(config, rank), store, rank, count)


def _loop(config, attempt, stop_after, prepare, nodes, environment):
    os.environ.update(environment or {})
    link = StoppingLink(RunDir(config.run.dir), attempt)
    if nodes:
        link.node = os.environ["NODE"] = nodes[dist.get_rank()]
    device = choose_device(config, dist.get_rank())
    try:
        link.loop = Trainer(config, connected_mesh(config, device), link, train_module_for(config, link))
        link.stop_after = stop_after
        if prepare:
            prepare(link.loop.module)
        return link.loop.fit()
    except K3Error as error:
        return str(error)


def run_loop(config, stop_after=None, prepare=None, nodes=None, environment=None, seconds=HANG_SECONDS):
    """One attempt. Gives the exit status, or the error's message. `nodes` names each rank's, as $NODE."""
    run = RunDir(config.run.dir)
    run.create()
    run.save_config(config)
    lease = Lease(run, lambda _: True, None, 0)
    try:
        arguments = config, lease.number, stop_after, prepare, nodes, environment
        return on_ranks(world_size(config), _loop, *arguments, join=functools.partial(_join, config), seconds=seconds)[
            0
        ]
    finally:
        with contextlib.suppress(OSError):  # The disk may be full.
            lease.release("stopped", None)


def start(config, intent=Intent.TRAIN, **options):
    """All that k3 train or k3 resume does to a run, around `run_loop`. Raises what the command would refuse with."""
    check_run(config, intent)
    with preparing_start(config, intent):
        pass
    return run_loop(config, **options)


def resume(run, *overrides, **options):
    return start(resumed_config(RunDir(run), overrides), Intent.RESUME, **options)


def adopt(url, run, *overrides, **options):
    """k3 resume URL."""
    return start(adopted_config(str(url), [f"run.dir={run}", *overrides], print), Intent.ADOPT, **options)


def prune_to_one(where):
    """k3 checkpoint prune --keep 1."""
    catalog = Catalog(str(where), print)
    catalog.prune(catalog.config().checkpoint.model_copy(update={"keep": 1}), dry_run=False)


def saved_steps(folder):
    """The committed checkpoints of a run directory or a remote folder on this machine."""
    if (Path(folder) / "run.json").exists():
        return [checkpoint.step for checkpoint in committed(RunDir(folder))]
    return [checkpoint.step for checkpoint in RemoteTier.published(locate(folder)).committed()]


def pass_for_the_original(copy):
    """Makes a copy of a run directory that run itself, so that many tests can begin from one fixture."""
    identity = locate(copy / "run.json")
    identity.write_json(identity.read_json() | {"dir": str(copy), "inode": copy.stat().st_ino})


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def saved_tensors(run, prefix=""):
    """Every tensor of the newest checkpoint, whole."""
    reader = CheckpointReader(committed(RunDir(run))[-1])
    entries = {name: entry for name, entry in reader.index.tensors.items() if name.startswith(prefix)}
    tensors = {name: torch.empty(entry["shape"], dtype=DTYPES[entry["dtype"]]) for name, entry in entries.items()}
    reader.fill({name: TensorShard.whole(tensor) for name, tensor in tensors.items()})
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}


def saved_weights(run):
    return saved_tensors(run, MODEL_PREFIX)


def differing(ours, theirs):
    assert ours.keys() == theirs.keys()
    return [
        name for name in ours if ours[name].dtype != theirs[name].dtype or not torch.equal(ours[name], theirs[name])
    ]
