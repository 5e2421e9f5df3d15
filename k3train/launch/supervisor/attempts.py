"""The attempts of one supervisor, as the run directory, the terminal and MLflow hear of them."""

from __future__ import annotations

import socket
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from k3train.checkpoint.store.tiers import newest_step
from k3train.config import Config
from k3train.config.serialize import as_dict, changes_since
from k3train.errors import InputError
from k3train.launch.common.stacks import spell_ranks
from k3train.launch.job_environment import JobEnvironment
from k3train.launch.slurm.client import job_is_over
from k3train.launch.supervisor.local_launcher import log_file
from k3train.launch.supervisor.sidecars import Sidecars, check_observers
from k3train.launch.supervisor.topology import Route
from k3train.monitoring.console import Console
from k3train.monitoring.event_text import event_line
from k3train.monitoring.format import printable
from k3train.monitoring.provenance import code_change
from k3train.rundir import RunDir
from k3train.rundir.events import ENDINGS, ConfigChanged, Event, Start
from k3train.rundir.lease import Lease, attempt_folder
from k3train.storage import locate


class Attempts:
    """Holds the lease from here until `end`. Each start of the ranks is an attempt."""

    def __init__(self, config: Config, placement: JobEnvironment) -> None:
        self._config = config
        self._placement = placement
        self._run = RunDir(config.run.dir)
        if placement.job is None:  # A job that has waited in the queue trains without them.
            check_observers(config)
        self._run.create()
        self._lease = Lease(self._run, job_is_over, placement.job, placement.restarts)
        self._first = self._lease.number
        self.is_all_told = False  # Whether MLflow and the webhook have the end.
        self._console: Console | None = None
        self._observers = Sidecars(config, submitted=placement.job is not None)
        self._earlier_config = self._run.config_file.read_bytes() if self._run.config_file.exists() else None

    @property
    def number(self) -> int:
        return self._lease.number

    def begin(self) -> None:
        run = self._run
        values = as_dict(self._config)
        run.events.drop_torn_line()
        self._console = Console(run, self._config.train.steps, log_file(run.attempt_logs(self.number)))
        self._announce()
        if change := code_change(run, self.number):
            self.record(change)
        earlier = (locate(attempt_folder(run, number) / "config.json") for number in range(self.number - 1, 0, -1))
        if (file := next((f for f in earlier if f.is_file()), None)) and (
            changes := changes_since(file.read_json(), values)
        ):
            self.record(ConfigChanged(changes={key: (old, new) for key, (old, new) in changes.items()}))

    def renew(self, reason: str) -> None:
        """Raises `OSError` while the disk is full, and may then be called again."""
        self._lease.renew(reason)
        if self._console:
            self._console.go_on_in(log_file(self._run.attempt_logs(self.number)))
        self._announce()

    def _announce(self) -> None:
        self._run.metrics.drop_torn_line()
        with suppress(OSError):
            locate(self._lease.folder / "config.json").write_json(as_dict(self._config))
        self._observers.announce(self.number)
        placement = self._placement
        self.record(Start(host=socket.gethostname(), job=placement.job, ranks=placement.world_size, answers=True))

    def record_nodes(self, routes: Mapping[str, Route], ranks: int) -> None:
        """For a person who has a rank's number from NCCL, and wants its node and switch."""
        lines = (
            f"{name}\t{spell_ranks(range(slot * ranks, (slot + 1) * ranks))}\t{'.'.join(route)}\n"
            for slot, (name, route) in enumerate(routes.items())
        )
        if len(routes) > 1:
            with suppress(OSError):
                locate(self._lease.folder / "nodes.txt").write_bytes("".join(lines).encode())

    def record(self, event: Event) -> None:
        self.append(replace(event, attempt=self.number))

    def append(self, event: Event) -> None:
        """A full disk is the one thing that the journal cannot tell."""
        if not self._run.events.append(event) and (text := event_line(event)):
            with suppress(OSError):
                print(printable(text), file=sys.stderr, flush=True)

    def catch_up(self) -> None:
        self._run.events.catch_up()

    def take_back_config(self) -> None:
        """The next resume must not inherit a mistake."""
        if self._earlier_config and next(self._run.metrics.backward(), {}).get("attempt", 0) < self._first:
            locate(self._run.config_file).write_bytes(self._earlier_config)

    def feed_mlflow(self) -> None:
        """And send alerts, unless both are under way."""
        self._observers.start(self.number)

    def end(self, state: str, reason: str | None) -> None:
        """It may be called again, with an end that has turned out otherwise."""
        step = 0
        with suppress(OSError, InputError):
            step = newest_step(self._run) or 0
        self.record(ENDINGS[state](step=step, reason=reason))
        with suppress(OSError):
            self._lease.release(state, reason)
        self.is_all_told = self._observers.end(self.number, state, self.record)
        if self._console:
            self._console.close()
