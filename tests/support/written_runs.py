"""Fake run directories, whose times are known exactly, and a webhook server that records what it is sent."""

import contextlib
import http.server
import json
import threading
import time
from dataclasses import asdict

from k3train import load_config
from k3train.config.loader import with_overrides
from k3train.config.parallel_checks import world_size
from k3train.config.serialize import as_dict
from k3train.rundir import RunDir
from k3train.rundir.journal import Journal
from k3train.rundir.lease import Attempt, attempt_folder
from k3train.storage import locate

HOSTILE = (
    "<script>window.ran=1</script><img src=x onerror=window.ran=1> \x1b[2J\u202e <!channel> @here $\\x$ \udcff\nend"
)
# By kind of event, the required fields that no test is about.
_DEFAULT_FIELDS = {
    "ready": {"step": 0, "parameters": 1, "active_parameters": 1, "ranks": 1, "device": "cpu"},
    "fault": {"message": "broke", "counts": True, "checkpoint_step": 0},
    "spike": {"branch": 0, "grad_norm": 1.0},
    "profile": {"id": "1", "errors": []},
}


class FakeRun:
    """Writes a run directory as a launcher and a trainer would. The run began `ago` seconds before now.

    Each method moves the clock `now` on by `after` seconds, writes its records, and returns self.
    """

    def __init__(self, folder, *overrides, ago=20000):
        self.run = RunDir(folder)
        self.now = time.time() - ago
        self.config = load_config("tiny", [f"run.dir={folder}", f"mlflow.experiment={folder.parent.name}", *overrides])
        self.run.create()
        self.run.save_config(self.config)
        self.attempt = 0
        self.branch = 0
        self._job = None

    def change(self, *overrides):
        self.config = with_overrides(self.config, overrides)
        self.run.save_config(self.config)
        return self

    def event(self, kind, after=0, **details):
        self.now += after
        entry = {"time": self.now, "attempt": self.attempt, "kind": kind, **_DEFAULT_FIELDS.get(kind, {}), **details}
        Journal(self.run.events.path, dict, dict).append(entry)
        return self

    def submit(self, job, after=0):
        self.now += after
        folder = locate(self.run.path / "jobs")
        record = {"id": job, "time": self.now, "after_attempt": self.attempt}
        (folder / f"{len(folder.names()) + 1:04d}.json").write_json(record)
        return self

    def start(self, after=0, ready=10, job=None):
        self.attempt += 1
        self._job = job
        self.event("start", after, host="node1", job=job, ranks=world_size(self.config))
        self._started = self.now
        locate(attempt_folder(self.run, self.attempt) / "config.json").write_json(as_dict(self.config))
        self.lease("running")
        return self.event("ready", ready) if ready else self

    def lease(self, state, after=0, reason=None):
        self.now += after
        record = Attempt(self.attempt, self._started, self.now, state, reason, "node1", job=self._job)
        locate(attempt_folder(self.run, self.attempt) / "lease.json").write_json(asdict(record))
        return self

    def steps(self, first, last, seconds=2, after=0, **more):
        self.now += after
        for step in range(first, last + 1):
            self.now += seconds
            entry = {"attempt": self.attempt, "step": step, "loss": self.branch + 1 / step, "seconds": seconds}
            entry |= {"tokens_per_second": 512 / seconds, "time": self.now}
            self.run.metrics.append(entry | ({"branch": self.branch} if self.branch else {}) | more)
        return self

    def save(self, step, after=0, stall=0.5):
        return self.event(
            "checkpoint", after, tier="shared", step=step, bytes=2 * 10**9, seconds=3.0, stall_seconds=stall
        )

    def fault(self, kind, after=0, action="restart", reason="rank 1 on node1 broke", step=1):
        details = {"class": kind, "action": action, "reason": reason, "node": "node1", "rank": 1, "step": step}
        self.event("fault", after, **details)
        return self.lease("restarted") if action == "restart" else self

    def end(self, state, after=0, reason=None):
        return self.event(state, after, step=0, reason=reason).lease(state, reason=reason)

    def rollback(self, to, after=0, automatic=False):
        self.branch += 1
        details = {"branch": self.branch, "step": to, "from_step": to + 1, "skip": [to + 1, to + 2]}
        return self.event("rollback", after, **details, automatic=automatic, reason="the loss spiked")


@contextlib.contextmanager
def listening():
    """Yields a webhook server at `url`. It first answers with each of `statuses`, and keeps accepted `texts`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status = server.statuses.pop(0) if server.statuses else 200
            if status == 200:
                server.bodies.append(body)
                server.texts.append(body["text"])
            self.send_response(status)
            self.send_header("Retry-After", "7")
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.statuses = []
        server.bodies = []
        server.texts = []
        server.url = f"http://127.0.0.1:{server.server_port}/services/T0/B0/s3cr3t"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
