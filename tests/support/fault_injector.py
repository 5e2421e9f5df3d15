"""Injects every kind of cluster fault into one run on Slurm, in a seeded order."""

import collections
import contextlib
import dataclasses
import random
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from k3train.checkpoint.store.tiers import committed
from k3train.oncall.control import upload
from k3train.rundir import RunDir
from k3train.rundir.bad_nodes import bad_nodes
from k3train.rundir.events import Failed, Start, Stopped
from k3train.rundir.lease import attempt_folder
from k3train.storage import locate
from tests.support.cluster import Cluster
from tests.support.commands import events
from tests.support.faults import agents_of, ranks_of
from tests.support.gateway import Gateway, write_credentials
from tests.support.oncall import ask_the_run_directory, ask_the_storage, invoke
from tests.support.services import S3Server, wait_for

# Each fault, and how often it comes. Those that load torch afresh take the longest.
WEIGHTS = {
    "kill": 4,
    "kill_in_a_save": 3,
    "kill_in_a_load": 2,
    "kill_in_a_restart": 2,
    "freeze": 1,
    "freeze_in_a_save": 1,
    "freeze_in_a_load": 1,
    "damage_shards": 2,
    "truncate_shards": 2,
    "fill_the_disk": 1,
    "stall_s3": 1,
    "expire_credentials": 1,
    "cut_the_fabric": 0.3,
    "cut_a_node_off": 0.3,
    "hide_the_data": 0.4,
    "hide_the_run": 0.3,
    "kill_the_agent": 0.3,
    "freeze_the_agent": 0.2,
    "kill_the_supervisor": 0.2,
    "kill_the_job": 0.2,
}


@dataclasses.dataclass
class Site:
    """The cluster, the storage and the run that a soak test uses."""

    cluster: Cluster
    run: Path
    data: str
    remote: str
    full_disk: Callable
    s3_server: S3Server
    gateway: Gateway
    credentials: Path


class FaultInjector:
    """Each public method other than `inject` causes one fault, and is named in `WEIGHTS`."""

    def __init__(self, site, seed):
        self._site = site
        self._cluster = site.cluster
        self._run = RunDir(site.run)
        self._random = random.Random(seed)
        self._key_number = 0
        self.done = collections.Counter()

    def inject(self, faults, names=None):
        """Causes `faults` faults, first `names` and then random ones, and waits for the run to recover from each."""
        self._await_progress()
        while self.done.total() < faults:
            name = names.pop(0) if names else self._random.choices(list(WEIGHTS), WEIGHTS.values())[0]
            began = time.monotonic()
            getattr(self, name)()
            self.done[name] += 1
            self._check_status()
            self._await_progress()
            self._run_on_call_commands()
            print(f"{self.done.total():4} {name:20} {time.monotonic() - began:5.1f} s, step {self._step()}", flush=True)

    def _check_status(self):
        """Runs the commands that a person on call tries first, while the run is still recovering."""
        assert ask_the_run_directory(self._run.path)["state"] in ("running", "stalled", "queued")

    def _run_on_call_commands(self):
        """Runs the commands that leave the run's steps as they are, and readmits the bad nodes, which are mended by
        now.
        """
        run = self._run.path
        ask_the_storage(run)
        assert "saved step" in invoke("save", run)
        for node in bad_nodes(self._run):
            assert "Let in" in invoke("exclude", run, node, "--remove")
        assert "has no checkpoint of step" in invoke("rollback", run, "--to", 10**9, may_refuse=True)
        assert upload(self._run) is None  # A live run does its own.

    def _wait(self, condition, what, pause=0.02):
        def check():
            last = next(self._run.events.backward(), None)
            assert not isinstance(last, Failed | Stopped), f"the run was lost: {last}"
            return condition()

        return wait_for(check, what, seconds=300, pause=pause)

    def _training_nodes(self):
        """Returns the nodes of the newest attempt, once it has chosen them."""

        def read():
            with contextlib.suppress(FileNotFoundError):
                return (attempt_folder(self._run, self._attempt()) / "nodes.txt").read_text().splitlines()

        return [line.split()[0] for line in self._wait(read, "the nodes", pause=0.002)]

    def _any_node(self):
        return self._random.choice(self._training_nodes())

    def _ranks(self):
        return [rank for node in self._training_nodes() for rank in ranks_of(self._cluster.pid_of(node))]

    def _await_restart(self, attempt):
        self._wait(lambda: self._attempt() > attempt, "the restart", pause=0.002)

    def _step(self):
        return next(self._run.metrics.backward(), {}).get("step", 0)

    def _attempt(self):
        return next((start.attempt for start in self._run.events_of(Start)), 0)

    def _await_progress(self):
        """Waits until the run has made a step beyond all before it."""
        furthest = max((line["step"] for line in self._run.metrics.entries()), default=0)
        self._wait(lambda: self._step() > furthest, "progress")

    def _hit_rank(self, how="kill", moment=lambda: None):
        """Kills or suspends a random rank once `moment` has returned, and waits for the next attempt."""
        attempt = self._attempt()
        ranks = self._wait(self._ranks, "a rank", pause=0.005)
        moment()
        with contextlib.suppress(psutil.NoSuchProcess):
            getattr(self._random.choice(ranks), how)()
        self._await_restart(attempt)

    def _any_moment(self):
        time.sleep(self._random.uniform(0, 0.5))

    def _in_a_save(self):
        folder = self._random.choice(
            [self._run.checkpoints, next(self._cluster.disk_of(self._any_node()).glob("run-*"))]
        )

        def is_saving():
            with contextlib.suppress(FileNotFoundError):
                return any(folder.glob("step-*/.*.tmp"))

        self._wait(is_saving, "a save", pause=0.0005)

    def _in_a_load(self):
        """Returns at some time between the ranks' fork and their first step, which they mostly spend loading."""
        ready = events(self._run.path, "ready")[-1]
        usual = ready["time"] - events(self._run.path, "start", attempt=ready["attempt"])[0]["time"]
        time.sleep(self._random.uniform(0.5, 1) * min(usual, 3))

    def kill(self):
        self._hit_rank("kill", self._any_moment)

    def kill_in_a_save(self):
        self._hit_rank("kill", self._in_a_save)

    def kill_in_a_load(self):
        self.kill()
        self._hit_rank("kill", self._in_a_load)

    def kill_in_a_restart(self):
        self.kill()
        self._hit_rank("kill")

    def freeze(self):
        self._hit_rank("suspend", self._any_moment)

    def freeze_in_a_save(self):
        self._hit_rank("suspend", self._in_a_save)

    def freeze_in_a_load(self):
        self.kill()
        self._hit_rank("suspend", self._in_a_load)

    def _corrupt(self, change):
        """Corrupts a shard of the newest checkpoint, in one tier or several, and kills a rank. An older one stays
        whole.
        """
        self._wait(
            lambda: len(events(self._run.path, "checkpoint", tier="shared", attempt=self._attempt())) > 1, "saves"
        )

        def corrupt():
            step = f"step-{committed(self._run)[-1].step:08d}"
            folders = [
                *self._cluster.folder.glob("nodes/*/local/run-*/step-*"),
                self._run.checkpoints / step,
                locate(self._site.remote) / "checkpoints" / step,
            ]
            for folder in map(locate, folders[: self._random.randint(1, len(folders))]):
                with contextlib.suppress(FileNotFoundError, IndexError):
                    file = folder / self._random.choice([name for name in folder.names() if name.startswith("rank-")])
                    file.write_bytes(change(file.read_bytes()))

        def freeze_and_corrupt():
            for rank in self._ranks():
                rank.suspend()
            corrupt()

        self._hit_rank("kill", freeze_and_corrupt)

    def damage_shards(self):
        def change(data):
            at = self._random.randrange(len(data))
            return data[:at] + bytes([data[at] ^ 0x10]) + data[at + 1 :]

        self._corrupt(change)

    def truncate_shards(self):
        self._corrupt(lambda data: data[: self._random.randrange(len(data))])

    def fill_the_disk(self):
        """Fills the shared disk until a save has failed, which the nodes' own disks show by having a later one.

        Half the time, a rank dies while nothing can be written.
        """
        attempt = self._attempt()
        kills = self._random.random() < 0.5
        ranks = self._ranks()

        def newest_on_the_nodes():
            return max((folder.name for folder in self._cluster.folder.glob("nodes/*/local/run-*/step-*")), default="")

        with self._site.full_disk() as top_up:
            for _ in range(3):
                before = newest_on_the_nodes()
                self._wait(lambda before=before: top_up() or newest_on_the_nodes() > before, "a failed save")
            ask_the_run_directory(self._run.path)
            if kills:
                with contextlib.suppress(psutil.NoSuchProcess):
                    self._random.choice(ranks).kill()
                time.sleep(1)
        self._wait(lambda: self._attempt() > attempt or not kills, "the restart")

    def stall_s3(self):
        with self._site.s3_server.stalled():
            if self._random.random() < 0.5:
                self.kill()
            for _ in range(4):
                self._await_progress()
            self._check_status()

    def expire_credentials(self):
        """Expires the S3 key until an upload has failed, and then provides a new one."""

        def count(kind):
            return len(events(self._run.path, kind, tier="remote"))

        failures = count("checkpoint_failed")
        self._site.gateway.expired_keys.add(f"key-{self._key_number}")
        self._wait(lambda: count("checkpoint_failed") > failures, "a failed upload", pause=0.2)
        uploads = count("checkpoint")
        self._key_number = (self._key_number + 1) % 100
        self._site.gateway.expired_keys.discard(write_credentials(self._site.credentials, self._key_number))
        self._wait(lambda: count("checkpoint") > uploads, "an upload", pause=0.2)

    def _cut(self, *interface):
        """Cuts a node's link until the job has gone on without the node, or has begun to wait for it."""
        attempt = self._attempt()
        waits = len(events(self._run.path, "node_awaited"))
        self._any_moment()
        with self._cluster.link_cut(self._any_node(), *interface):
            self._wait(
                lambda: self._attempt() > attempt or len(events(self._run.path, "node_awaited")) > waits,
                "the cut to be noticed",
                pause=0.2,
            )
        self._await_restart(attempt)

    def cut_the_fabric(self):
        self._cut("ib0")

    def cut_a_node_off(self):
        self._cut()

    def _hide(self, folder):
        """Hides a folder from one node until that is excluded."""
        attempt = self._attempt()
        node = self._any_node()
        self._any_moment()
        with self._cluster.hidden(node, folder):
            self._wait(lambda: node in bad_nodes(self._run), f"{node} to be excluded", pause=0.2)
        self._await_restart(attempt)

    def hide_the_data(self):
        self._hide(self._site.data)

    def hide_the_run(self):
        self._hide(self._run.path.parent)

    def _hit_agent(self, how):
        attempt = self._attempt()
        agents = agents_of(self._cluster.pid_of(self._any_node()))
        self._any_moment()
        getattr(agents[0], how)()
        if how == "suspend":
            waits = len(events(self._run.path, "node_awaited"))
            self._wait(lambda: len(events(self._run.path, "node_awaited")) > waits, "its silence", pause=0.2)
            agents[0].resume()
        self._await_restart(attempt)

    def kill_the_agent(self):
        self._hit_agent("kill")

    def freeze_the_agent(self):
        self._hit_agent("suspend")

    def kill_the_supervisor(self):
        attempt = self._attempt()
        host = next(self._run.events_of(Start)).host
        self._any_moment()
        for process in self._cluster.processes_on(host):
            with contextlib.suppress(psutil.NoSuchProcess):
                if "submitit.core._submit" in process.cmdline():
                    process.kill()
        self._await_restart(attempt)

    def kill_the_job(self):
        attempt = self._attempt()
        self._any_moment()
        self._cluster.kill_all_processes()
        self._await_restart(attempt)
