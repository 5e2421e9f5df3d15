"""A run as a job on the test cluster."""

import k3train
from k3train.checkpoint.store.pretrained import load_run_config
from k3train.rundir import RunDir
from k3train.rundir.lease import latest_attempt
from tests.support.commands import events, k3, k3_json, submission, wait_for_step
from tests.support.faults import ENDLESS, assert_as_if_unbroken
from tests.support.services import wait_for

SETTINGS = [*ENDLESS, "checkpoint.every_steps=20", "mlflow.enabled=false"]
OVER_THE_FABRIC = {"GLOO_SOCKET_IFNAME": "ib0"}


class Submitted:
    """Submits an endless run, and follows it through its attempts."""

    def __init__(self, cluster, run, data, *more, env=None, **options):
        self.cluster = cluster
        self.run = run
        self._data = data
        self._attempt = 0
        self.warnings = k3(
            *submission(run, data, *SETTINGS, *more), env=OVER_THE_FABRIC | (env or {}), **options
        ).stderr
        self.id = k3_json("status", run)["job_id"]

    def field(self, name):
        return self.cluster.field(self.id, name)

    def trains_again(self):
        """Waits until the next attempt has gone beyond every step so far."""
        self._attempt += 1
        steps = (line["step"] for line in RunDir(self.run).metrics.entries() if line["attempt"] < self._attempt)
        wait_for_step(self.run, max(steps, default=0) + 6, self._attempt)

    def nodes(self):
        """Returns the nodes that have trained in the current attempt, sorted by name."""
        lines = (self.run / f"attempts/{self._attempt:04d}/nodes.txt").read_text().splitlines()
        return sorted(line.split()[0] for line in lines)

    def bad_nodes(self):
        return k3train.Run(self.run).status()["bad_nodes"]

    def faults(self):
        return [(fault["class"], fault["action"], fault["node"]) for fault in events(self.run, "fault")]

    def finishes_after_the_requeue(self):
        wait_for(lambda: self.field("JobState") == "PENDING", "the requeue")
        return self.finishes_in_its_next_start()

    def finishes_in_its_next_start(self):
        """Gives the run an end a few steps ahead, which a requeued job reads from its config."""
        folder = RunDir(self.run)
        last = max((line["step"] for line in folder.metrics.entries()), default=0)
        folder.save_config(load_run_config(folder, [f"train.steps={last + 3}"]))
        return self

    def as_if_unbroken(self, ranks=2):
        assert k3train.Run(self.run).wait(200)["state"] == "finished"
        wait_for(self.cluster.is_empty, "the job to end")
        self._attempt = latest_attempt(RunDir(self.run)).number
        assert_as_if_unbroken(self.run, self._data, *SETTINGS, f"parallel.dp={ranks}")

    def stops_as_if_unbroken(self, ranks=2):
        assert k3train.Run(self.run).stop()["state"] == "stopped"
        assert_as_if_unbroken(self.run, self._data, *SETTINGS, f"parallel.dp={ranks}", state="stopped")


def preempt(cluster):
    nodes = f"--nodes={len(cluster.nodes)}"
    cluster("sbatch", "--partition=urgent", nodes, "--exclusive", "--output=/dev/null", "--wrap=true")
