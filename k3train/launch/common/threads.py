"""Chooses how many OpenMP threads a rank computes with, and how they wait."""

from __future__ import annotations

import os

import psutil

from k3train.config import ModelConfig

# The smallest hidden size that gets several threads. Below it, an operator is over before a second thread has woken.
_NARROWEST_FOR_THREADS = 512


def set_default_threads(model: ModelConfig, ranks_on_node: int, most: int | None = None) -> None:
    """Sets ``OMP_NUM_THREADS`` and ``OMP_WAIT_POLICY``, unless the user has. Call it before torch is imported.

    A rank gets its share of the physical cores, and no more than `most`. Its threads sleep while they wait. OpenMP's
    default is to spin, and beside other processes each thread then uses up the time that its partner needs: a step can
    take fifty times as long.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if cores > 2:
        cores = min(cores, psutil.cpu_count(logical=False) or cores)
    threads = min(cores // ranks_on_node, cores if most is None else most)
    if model.hidden_size < _NARROWEST_FOR_THREADS:
        threads = 1
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, threads)))
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
