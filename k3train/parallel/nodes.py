"""Finds out how a job's ranks are divided among its nodes."""

from __future__ import annotations

import hashlib
import itertools
import math
import os
import socket
from collections.abc import Iterable
from contextlib import suppress

import torch

from k3train.parallel.group import Group


def detect_ranks_per_node(world: Group, device: torch.device) -> int:
    """Returns `ranks_per_node` of the job's hosts. All ranks call it together."""
    return ranks_per_node(world.stack(torch.tensor([_host()], device=device)).flatten().tolist())


def ranks_per_node(hosts: Iterable[object]) -> int:
    """Returns the largest n for which the first n ranks share one of their `hosts`, so do the next n, and so on."""
    return math.gcd(*(len(list(ranks)) for _, ranks in itertools.groupby(hosts)))


def _host() -> int:
    """Returns a hash of this process's host. Each network namespace of a machine counts as a host."""
    name = socket.gethostname()
    with suppress(OSError):  # Only Linux has namespaces.
        name += os.readlink("/proc/self/ns/net")
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:7])
