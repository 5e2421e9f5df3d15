"""Prepares ``k3 eval`` or ``k3 lengths`` to send a model's weights to running engines."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from k3train.config import Config
from k3train.config.loader import from_dict
from k3train.errors import InputError, some
from k3train.orchestrator.pretrained_source import pretrained_if_readable
from k3train.posttrain.engines.check import busy_urls, inspect_engines
from k3train.posttrain.engines.client import EngineError
from k3train.rundir import RunDir
from k3train.rundir.lease import latest_attempt


@contextmanager
def borrowed_engines(config: Config) -> Iterator[Config]:
    """Checks the servers of ``rl.engine.urls``, and gives a config whose weights go through a folder of their own.

    The run's folder may be in use, or not be writable.
    """
    settings = config.rl.engine
    if not settings.urls:
        yield config
        return
    _check_free(config)
    folder = os.path.join(settings.weights_dir or os.getcwd(), f"k3-weights-{secrets.token_hex(4)}")
    try:
        os.makedirs(folder)
    except OSError as error:
        raise InputError(
            f"the weights for the engines cannot be written in {os.path.dirname(folder)}: {error.strerror}. "
            "Name a folder that they can read in rl.engine.weights_dir."
        ) from None
    try:
        yield config.replace(rl={"engine": settings.model_copy(update={"weights_dir": folder})})
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _check_free(config: Config) -> None:
    """Refuses engines of which none answers, and those whose weights someone else is using."""
    servers = inspect_engines(config)
    if all(isinstance(server, EngineError) for server in servers.values()):
        reasons = some((f"{url}: {error}" for url, error in servers.items()), 3)
        raise InputError(f"no engine of rl.engine.urls answers ({reasons})")
    if taken := sorted({*busy_urls(servers), *(servers.keys() & _urls_of_live_run(config))}):
        raise InputError(
            f"this would replace the weights of engines that are in use: {some(taken, 3)}. Name others in "
            "rl.engine.urls, or sample without an engine by rl.engine.urls=[]."
        )


def _urls_of_live_run(config: Config) -> set[str]:
    """Returns the engines of the run behind ``model.pretrained``, if it is training. They are idle in its updates."""
    source = pretrained_if_readable(config)
    if not (source and source.checkpoint):
        return set()
    run = RunDir(from_dict(source.checkpoint.state()["config"]).run.dir)
    attempt = latest_attempt(run)
    # It may have been given other engines since the checkpoint.
    return set(run.config().rl.engine.urls) if attempt and attempt.is_live() else set()
