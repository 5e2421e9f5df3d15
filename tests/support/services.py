"""Real servers on loopback. Each starts when a test first needs it."""

import contextlib
import json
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
CERTIFICATE = Path(os.environ.get("AWS_CA_BUNDLE", ""))  # conftest.py names it. The file also has its key.
SECRET_KEY = "testsecret"
MLFLOW_PASSWORD = "a-long-enough-s3cr3t"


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
    """It knows the access keys test, key-0 to key-99, and reader, which may not write."""

    def __init__(self, endpoint, plain_endpoint, process):
        self.endpoint = endpoint
        self.plain_endpoint = plain_endpoint
        self._process = process

    @contextlib.contextmanager
    def stalled(self):
        """It takes connections and answers nothing."""
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)


def _make_certificate():
    """One for all test processes, for this machine and for the test cluster's storage host."""
    CERTIFICATE.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CERTIFICATE.parent) as folder:
        command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes"]
        command += ["-days", "3650", "-subj", "/CN=k3train tests", "-keyout", "-"]
        command += ["-addext", "subjectAltName=IP:127.0.0.1,DNS:storage"]
        draft = Path(folder, "draft")
        draft.write_bytes(subprocess.run(command, check=True, capture_output=True).stdout)
        with contextlib.suppress(FileExistsError):
            os.link(draft, CERTIFICATE)


def _write_identities(file):
    def identity(name, keys, actions):
        credentials = [{"accessKey": key, "secretKey": SECRET_KEY} for key in keys]
        return {"name": name, "credentials": credentials, "actions": actions}

    owner = identity("owner", ["test", *(f"key-{number}" for number in range(100))], ["Admin"])
    file.write_text(json.dumps({"identities": [owner, identity("reader", ["reader"], ["Read", "List"])]}))
    return file


@pytest.fixture(scope="session")
def s3_server():
    import boto3
    from botocore.exceptions import BotoCoreError, ClientError

    weed = shutil.which("weed", path=f"{ROOT}/.services/bin:{os.environ['PATH']}")
    if not weed:
        unavailable("this needs an S3 server")
    port = free_ports(*range(5), *range(10000, 10004))
    _make_certificate()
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
            "s3.port.https": port + 4,
            "s3.cert.file": CERTIFICATE,
            "s3.key.file": CERTIFICATE,
            "s3.config": _write_identities(Path(folder, "identities.json")),
            "master.volumeSizeLimitMB": 256,
            "volume.max": 200,
            "filer.localSocket": f"{folder}/f.sock",
            "s3.localSocket": f"{folder}/s.sock",
        }
        command = [weed, "server", *(f"-{name}={value}" for name, value in options.items())]
        with running(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=os.environ | {"TMPDIR": folder}
        ) as process:
            endpoint = f"https://127.0.0.1:{port + 4}"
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
            yield S3Server(endpoint, f"http://127.0.0.1:{port}", process)


@pytest.fixture
def s3(s3_server, monkeypatch):
    """An empty s3:// folder, over HTTPS."""
    from k3train.storage.s3_client import forget_clients

    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server.endpoint)
    forget_clients()
    return f"s3://tests/{uuid.uuid4().hex}"


def answers(url):
    with contextlib.suppress(OSError):
        return urllib.request.urlopen(url, timeout=5).read()


@contextlib.contextmanager
def started_mlflow(folder, *options, passwords=False, python=sys.executable):
    """Gives its URL. With `passwords`, admin may do all. `python` may have another release of MLflow."""
    from k3train.monitoring.mlflow.client import QUIET_ENVIRONMENT

    port = free_ports(0)
    command = [python, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}", "--workers=1", *options]
    command += [f"--backend-store-uri=sqlite:///{folder}/mlflow.db", f"--artifacts-destination={folder}/artifacts"]
    environment = os.environ | QUIET_ENVIRONMENT
    if passwords:
        (folder / "auth.ini").write_text(
            f"[mlflow]\ndefault_permission = READ\ndatabase_uri = sqlite:///{folder}/auth.db\n"
            f"admin_username = admin\nadmin_password = {MLFLOW_PASSWORD}\n"
        )
        environment |= {"MLFLOW_AUTH_CONFIG_PATH": f"{folder}/auth.ini", "MLFLOW_FLASK_SERVER_SECRET_KEY": "test"}
        command.append("--app-name=basic-auth")
    with (
        open(folder / "server.log", "wb") as log,
        running(command, env=environment, cwd=folder, stdout=log, stderr=log) as server,
    ):
        wait_for(lambda: answers(f"http://127.0.0.1:{port}/health") or server.poll() is not None, "the MLflow server")
        assert server.poll() is None, (folder / "server.log").read_text()
        yield f"http://127.0.0.1:{port}"


@pytest.fixture(scope="session")
def mlflow_server(tmp_path_factory):
    with started_mlflow(tmp_path_factory.mktemp("mlflow")) as uri:
        yield uri


@pytest.fixture(scope="session")
def old_mlflow_server(tmp_path_factory):
    """MLflow 3.9, with passwords. OLD_MLFLOW names a virtual environment with another release."""
    python = Path(os.environ.get("OLD_MLFLOW") or ROOT / ".services/mlflow-3.9", "bin/python")
    if not python.exists():
        unavailable("this needs MLflow 3.9")
    with started_mlflow(tmp_path_factory.mktemp("old-mlflow"), passwords=True, python=python) as uri:
        yield uri
