"""Real servers on loopback. Each starts when a test first needs it."""

import contextlib
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
import uuid
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SANDBOX = ROOT / "scripts" / "slurm-sandbox"


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{reason}: run make services")


def free_ports(*offsets):
    """A port below the ephemeral range that is free at each of the offsets."""
    while True:
        base = random.SystemRandom().randrange(12000, 22000)
        with contextlib.suppress(OSError):
            for offset in offsets:
                socket.create_server(("127.0.0.1", base + offset)).close()
            return base


def wait_for(condition, what, seconds=180, pause=0.1):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(pause)
    return value


@contextlib.contextmanager
def running(command, **options):
    """Ends the process and all that it started."""
    process = subprocess.Popen(
        [str(word) for word in command], start_new_session=True, stdin=subprocess.DEVNULL, **options
    )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


class Cluster:
    """Four nodes, each with a disk of its own at `local`."""

    def __init__(self, folder):
        self.folder, self.local = Path(folder), f"{folder}/local"
        self._settings = {"SLURM_SANDBOX_DIR": folder, "SLURM_SANDBOX_PORT": str(free_ports(*range(7)))}

    def sandbox(self, *arguments):
        subprocess.run([SANDBOX, *arguments], env=os.environ | self._settings, check=True)

    def __call__(self, *command):
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    def disk_of(self, node):
        return self.folder / "nodes" / node / "local"

    def is_empty(self):
        return not self("squeue", "--noheader")

    def cut_power(self, node):
        self.sandbox("kill-node", node)

    def declare_down(self, node):
        """As Slurm does by itself after half a minute."""
        self("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test")


@pytest.fixture(scope="session")
def slurm_cluster():
    if not shutil.which("slurmctld", path=os.environ["PATH"] + ":/usr/sbin") or os.geteuid() != 0:
        unavailable("this needs Slurm, and root to start it")
    with tempfile.TemporaryDirectory(prefix="k3-slurm-", dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        cluster = Cluster(folder)
        cluster.sandbox("up", "4")
        try:
            yield cluster
        finally:
            cluster.sandbox("down")


@pytest.fixture
def cluster(slurm_cluster, monkeypatch):
    """With all nodes in service, and no job."""
    monkeypatch.setenv("SLURM_CONF", f"{slurm_cluster.folder}/etc/client.conf")
    for number in range(1, 5):
        slurm_cluster.sandbox("revive-node", f"node{number}")
    wait_for(slurm_cluster.is_empty, "the last test's jobs to end")
    yield slurm_cluster
    slurm_cluster("scancel", "--user=root")


@contextlib.contextmanager
def small_disk(folder, megabytes):
    """A real file system at `folder`. Gives a context in which it is full."""
    folder.mkdir(exist_ok=True)
    if subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={megabytes}m", "k3-test", folder]).returncode:
        unavailable("this needs root, to mount a small disk")

    @contextlib.contextmanager
    def full():
        """Gives a function that fills what has been freed since."""

        def top_up():
            with contextlib.suppress(OSError):
                while True:
                    ballast.write(bytes(1 << 20))

        try:
            with open(folder / "ballast", "wb", buffering=0) as ballast:
                top_up()
                yield top_up
        finally:
            (folder / "ballast").unlink()

    try:
        yield full
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


class S3Server:
    def __init__(self, endpoint, process):
        self.endpoint, self._process = endpoint, process

    @contextlib.contextmanager
    def stalled(self):
        """It takes connections and answers nothing."""
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)


@pytest.fixture(scope="session")
def s3_server():
    import boto3
    from botocore.exceptions import BotoCoreError, ClientError

    weed = shutil.which("weed", path=f"{ROOT}/.services/bin:{os.environ['PATH']}")
    if not weed:
        unavailable("this needs an S3 server")
    port = free_ports(*range(4), *range(10000, 10004))
    with tempfile.TemporaryDirectory(prefix="k3-s3-", dir="/tmp") as folder:
        options = {
            "dir": folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.peers": "none",
            **{f"{name}.port": port + offset for offset, name in enumerate(["s3", "master", "volume", "filer"])},
            "s3": "true",
            "s3.port.iceberg": 0,
            "master.volumeSizeLimitMB": 256,
            "volume.max": 200,
            "filer.localSocket": f"{folder}/f.sock",
            "s3.localSocket": f"{folder}/s.sock",
        }
        command = [weed, "server", *(f"-{name}={value}" for name, value in options.items())]
        with running(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=os.environ | {"TMPDIR": folder}
        ) as process:
            endpoint = f"http://127.0.0.1:{port}"
            client = boto3.client("s3", endpoint_url=endpoint)

            def ready():
                with contextlib.suppress(BotoCoreError, ClientError):
                    if not client.list_buckets().get("Buckets"):
                        client.create_bucket(Bucket="tests")
                    return client.put_object(Bucket="tests", Key="ready", Body=b"1")

            wait_for(ready, "the S3 server")

            def prompt():
                began = time.monotonic()
                for number in range(16):
                    client.put_object(Bucket="tests", Key=f"warm/{number}", Body=bytes(1 << 16))
                return time.monotonic() - began < 2

            # Its first writes take seconds, which a test with a short deadline would take for a stall.
            wait_for(prompt, "the S3 server to warm up")
            yield S3Server(endpoint, process)


@pytest.fixture
def s3(s3_server, monkeypatch):
    """An empty s3:// folder."""
    from k3train.storage.s3 import _client

    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server.endpoint)
    _client.cache_clear()
    return f"s3://tests/{uuid.uuid4().hex}"


def answers(url):
    with contextlib.suppress(OSError):
        return urllib.request.urlopen(url, timeout=5).read()


@pytest.fixture(scope="session")
def mlflow_server(tmp_path_factory):
    from k3train.monitoring.tracking import QUIET_ENVIRONMENT

    folder, port = tmp_path_factory.mktemp("mlflow"), free_ports(0)
    command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    command += [f"--backend-store-uri=sqlite:///{folder}/mlflow.db", f"--artifacts-destination={folder}/artifacts"]
    with running(command, env=os.environ | QUIET_ENVIRONMENT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
        wait_for(lambda: answers(f"http://127.0.0.1:{port}/health"), "the MLflow server")
        yield f"http://127.0.0.1:{port}"
