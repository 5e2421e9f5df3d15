"""Checks the engines to which ``k3 eval`` or ``k3 lengths`` is about to send a model's weights."""

from __future__ import annotations

from k3train.config import Config
from k3train.config.loader import from_dict
from k3train.errors import InputError, some
from k3train.orchestrator.pretrained_source import pretrained_if_readable
from k3train.posttrain.engines.check import busy_urls, inspect_engines
from k3train.posttrain.engines.client import EngineError
from k3train.rundir import RunDir
from k3train.rundir.lease import latest_attempt


def check_free_engines(config: Config) -> None:
    """Refuses engines of which none answers, and those whose weights someone else is using."""
    if not config.rl.engine.urls:
        return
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
    theirs = from_dict(source.checkpoint.state()["config"])
    attempt = latest_attempt(RunDir(theirs.run.dir))
    return set(theirs.rl.engine.urls) if attempt and attempt.is_live() else set()
