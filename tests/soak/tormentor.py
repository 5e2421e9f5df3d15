"""Does to one run of k3 train, in an order that a seed gives, all that a cluster can."""

import collections
import contextlib
import os
import random
import subprocess
import time

import psutil

from k3train.launch.control import upload
from k3train.rundir import RunDir
from k3train.rundir.checkpoints import committed
from k3train.rundir.events import Start
from k3train.storage import locate
from tests.support.commands import K3, events
from tests.support.faults import agents_of, is_alive, ranks_of
from tests.support.oncall import ask_the_run_directory, ask_the_storage, invoke
from tests.support.services import running, wait_for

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
    "kill_the_agent": 0.3,
    "freeze_the_agent": 0.2,
    "kill_the_supervisor": 0.3,
}


class Tormentor:
    def __init__(self, command, run, local, remote, full_disk, s3_server, seed):
        self._command, self._run, self._local, self._remote = command, RunDir(run), local, locate(remote)
        self._full_disk, self._s3, self._random = full_disk, s3_server, random.Random(seed)
        self._stack, self.seen, self.done = contextlib.ExitStack(), set(), collections.Counter()

    def __enter__(self):
        self._output = self._stack.enter_context(open(self._local.with_name("output"), "ab"))
        self._start()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _start(self):
        self.launcher = self._stack.enter_context(
            running([*K3, *self._command], stdout=self._output, stderr=subprocess.STDOUT)
        )

    def torment(self, faults, names=None):
        """`names`, or else random ones until `faults` have been done."""
        self._advance()
        while self.done.total() < faults:
            name = names.pop(0) if names else self._random.choices(list(WEIGHTS), WEIGHTS.values())[0]
            began = time.monotonic()
            getattr(self, name)()
            self.done[name] += 1
            self._look()
            self._advance()
            self._act()
            print(f"{self.done.total():4} {name:20} {time.monotonic() - began:5.1f} s, step {self._step()}", flush=True)

    def _look(self):
        """What a person on call does first, while the run is still recovering."""
        assert ask_the_run_directory(self._run.path)["state"] in ("running", "stalled")

    def _act(self):
        """The commands that leave the run's steps as they are."""
        run = self._run.path
        ask_the_storage(run)
        assert "saved step" in invoke("save", run)
        assert "Excluded" in invoke("exclude", run, "elsewhere")
        assert "Let in" in invoke("exclude", run, "elsewhere", "--remove")
        assert "has no checkpoint of step" in invoke("rollback", run, "--to", 10**9, may_refuse=True)
        assert upload(self._run) is None  # A live run does its own.

    def _wait(self, condition, what, pause=0.02):
        def check():
            assert self.launcher.poll() is None, (
                f"the run was lost: {self._local.with_name('output').read_text()[-3000:]}"
            )
            return condition()

        return wait_for(check, what, pause=pause)

    def _step(self):
        return next(self._run.metrics.backward(), {}).get("step", 0)

    def _attempt(self):
        return next((start.attempt for start in self._run.events_of(Start)), 0)

    def _advance(self):
        """Until the newest attempt has gone beyond all before it."""
        furthest = max((line["step"] for line in self._run.metrics.entries()), default=0)
        self._wait(lambda: self._step() > furthest, "progress")
        self.seen |= set(psutil.Process(self.launcher.pid).children(recursive=True))

    def _strike(self, how="kill", moment=lambda: None):
        """At `moment`, one of the ranks. It returns once the next attempt has begun."""
        attempt, ranks = self._attempt(), self._wait(lambda: ranks_of(self.launcher.pid), "a rank", pause=0.005)
        self.seen |= set(ranks)
        moment()
        with contextlib.suppress(psutil.NoSuchProcess):
            getattr(self._random.choice(ranks), how)()
        self._wait(lambda: self._attempt() > attempt, "the restart", pause=0.002)

    def _any_moment(self):
        time.sleep(self._random.uniform(0, 0.5))

    def _in_a_save(self):
        folder = self._random.choice([self._run.checkpoints, next(self._local.glob("run-*"))])

        def is_saving():
            with contextlib.suppress(FileNotFoundError):
                return any(folder.glob("step-*/.*.tmp"))

        self._wait(is_saving, "a save", pause=0.0005)

    def _in_a_load(self):
        """Between the ranks' fork and their first step, which is mostly joining up and loading."""
        ready = events(self._run.path, "ready")[-1]
        usual = ready["time"] - events(self._run.path, "start", attempt=ready["attempt"])[0]["time"]
        time.sleep(self._random.uniform(0.5, 1) * min(usual, 3))

    def kill(self):
        self._strike("kill", self._any_moment)

    def kill_in_a_save(self):
        self._strike("kill", self._in_a_save)

    def kill_in_a_load(self):
        self.kill()
        self._strike("kill", self._in_a_load)

    def kill_in_a_restart(self):
        self.kill()
        self._strike("kill")

    def freeze(self):
        self._strike("suspend", self._any_moment)

    def freeze_in_a_save(self):
        self._strike("suspend", self._in_a_save)

    def freeze_in_a_load(self):
        self.kill()
        self._strike("suspend", self._in_a_load)

    def _spoil(self, change):
        """A shard of the newest checkpoint, in one tier or in several. An older one stays whole."""
        self._wait(
            lambda: len(events(self._run.path, "checkpoint", tier="shared", attempt=self._attempt())) > 1, "saves"
        )

        def spoil():
            step = f"step-{committed(self._run)[-1].step:08d}"
            folders = [
                *self._local.glob("run-*/step-*"),
                self._run.checkpoints / step,
                self._remote / "checkpoints" / step,
            ]
            for folder in map(locate, folders[: self._random.randint(1, len(folders))]):
                with contextlib.suppress(FileNotFoundError, IndexError):
                    file = folder / self._random.choice([name for name in folder.names() if name.startswith("rank-")])
                    file.write_bytes(change(file.read_bytes()))

        def all_still_and_spoil():
            for rank in ranks_of(self.launcher.pid):
                rank.suspend()
            spoil()

        self._strike("kill", all_still_and_spoil)

    def damage_shards(self):
        def change(data):
            at = self._random.randrange(len(data))
            return data[:at] + bytes([data[at] ^ 0x10]) + data[at + 1 :]

        self._spoil(change)

    def truncate_shards(self):
        self._spoil(lambda data: data[: self._random.randrange(len(data))])

    def fill_the_disk(self):
        """Until a save has failed. Half the time, a rank dies while nothing can be written."""

        def failures():
            return self._local.with_name("output").read_text().count("No space left")

        before, attempt, kills = failures(), self._attempt(), self._random.random() < 0.5
        with self._full_disk() as top_up:
            self._wait(lambda: top_up() or failures() > before, "a failed save")
            ask_the_run_directory(self._run.path)
            if kills:
                self._random.choice(ranks_of(self.launcher.pid)).kill()
                time.sleep(1)
        self._wait(lambda: self._attempt() > attempt or not kills, "the restart")

    def stall_s3(self):
        with self._s3.stalled():
            if self._random.random() < 0.5:
                self.kill()
            for _ in range(4):
                self._advance()
            self._look()

    def _strike_agent(self, how):
        attempt, (agent,) = self._attempt(), agents_of(self.launcher.pid)
        self._any_moment()
        getattr(agent, how)()
        self._wait(lambda: self._attempt() > attempt, "the restart")

    def kill_the_agent(self):
        self._strike_agent("kill")

    def freeze_the_agent(self):
        self._strike_agent("suspend")

    def kill_the_supervisor(self):
        """As Slurm would, this then starts the job again."""
        attempt = self._attempt()
        self._any_moment()
        os.kill(self.launcher.pid, 9)
        self.launcher.wait()
        wait_for(lambda: not self.left_behind(), "its processes to end", seconds=20)
        assert ask_the_run_directory(self._run.path)["state"] == "failed"
        self._start()
        self._wait(lambda: self._attempt() > attempt, "the start")

    def left_behind(self):
        return [process for process in self.seen if is_alive(process)]
