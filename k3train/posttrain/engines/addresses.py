"""Finds a run's engines and their key."""

from __future__ import annotations

import hmac
import os
from dataclasses import dataclass, field

from k3train.config import Config


@dataclass
class JobEngines:
    """What this process has been told of the engines that its job starts.

    The node's agent fills it in, and its ranks inherit it and get each change. It is not kept in environment variables,
    which would pass the key on to the code that RL's environments run.
    """

    key: str = field(default="", repr=False)
    urls: list[str | None] = field(default_factory=list)


JOB_ENGINES = JobEngines()


def key_of_job(token: str) -> str:
    """Returns the key of the engines that a job starts. It crosses the network, and tells nothing of the `token`."""
    return hmac.new(token.encode(), b"engine key", "sha256").hexdigest()


def engine_urls(config: Config) -> list[str | None]:
    """Returns the present address of each replica, or None for one that has none yet.

    Rank 0 calls it about once a second while it samples, and so learns of a replica that has moved.
    """
    return list(JOB_ENGINES.urls if config.rl.engine.replicas else config.rl.engine.urls)


def engine_key(config: Config) -> str:
    """Returns the engines' key, or "" if they have none."""
    if config.rl.engine.replicas:
        return JOB_ENGINES.key
    return os.environ.get(config.rl.engine.key_variable, "").strip()
