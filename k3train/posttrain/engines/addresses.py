"""Finds a run's engines and their key."""

from __future__ import annotations

import os

from k3train.config import Config


def engine_urls(config: Config) -> list[str | None]:
    """Returns the present address of each replica, or None for one that has none yet.

    Rank 0 calls it about once a second while it samples, and so learns of a replica that has moved.
    """
    return list(config.rl.engine.urls)


def engine_key(config: Config) -> str:
    """Returns the engines' key, or "" if they have none."""
    return os.environ.get(config.rl.engine.key_variable, "").strip()
