"""Starts a serving engine on loopback: the stand-in, or the real vLLM with a plugin that runs a tiny K3."""

import contextlib
import os
import signal
import socket
import sys
import tempfile
from pathlib import Path

import pytest
import requests

from tests.support.services import ROOT, answers, free_ports, running, wait_for

KEY = "a-key-for-the-engine"
# What takes the place of `vllm` in a command. It needs `ROOT` on PYTHONPATH, or as the working directory.
STAND_IN = [sys.executable, "-m", "tests.support.vllm_stand_in"]
_VLLM_PYTHON = ROOT / ".venv/vllm/bin/python"
# For a test that runs on both. make test-peers selects the second by its id.
ENGINES = ["stand-in", pytest.param("real-vllm", marks=pytest.mark.peers)]
# What a run needs of a server that the user starts, and what keeps that server from reporting to anyone.
FLAGS = [
    "--enable-scale-out",
    "--logprobs-mode=processed_logprobs",
    "--generation-config=vllm",
    "--skip-tokenizer-init",
]
ENVIRONMENT = {
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
}


def command_of(engine):
    """Returns what takes the place of `vllm` for one of `ENGINES`."""
    if engine == "stand-in":
        return STAND_IN
    if not _VLLM_PYTHON.exists() or [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.fail("the real vLLM needs .venv/vllm and a network namespace of its own: run make test-peers")
    return [str(_VLLM_PYTHON), "-m", "tests.support.real_vllm"]


class Server:
    """A running engine. `get` and `post` send the key, and return the response."""

    def __init__(self, port, key, process, log):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.key = key
        self.process = process
        self.log = log
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}

    def get(self, path):
        return requests.get(self.url + path, headers=self._headers, timeout=120)

    def post(self, path, body=None):
        return requests.post(self.url + path, json=body, headers=self._headers, timeout=120)

    def metric(self, name):
        lines = self.get("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}{{"))

    def wait_until_ready(self):
        wait_for(lambda: answers(f"{self.url}/health") == b"" or self.process.poll() is not None, "the engine", 400)
        assert self.process.poll() is None, self.log.read_text()[-6000:]

    def kill(self):
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


@contextlib.contextmanager
def serving(folder, *flags, key=KEY, port=None, command=STAND_IN, environment=None, wait=True):
    """Gives a `Server` for the export in `folder`. Without `wait`, several can start at once.

    The stand-in sleeps for ``STAND_IN_STEP_SECONDS`` after each pass, if `environment` has it.
    """
    port = port or free_ports(0)
    variables = os.environ | ENVIRONMENT | ({"VLLM_API_KEY": key} if key else {}) | (environment or {})
    words = [*command, "serve", folder, "--host=127.0.0.1", f"--port={port}", *FLAGS, *flags]
    with (
        tempfile.TemporaryDirectory(prefix="engine-", ignore_cleanup_errors=True) as scratch,
        open(f"{scratch}/server.log", "wb") as log,
        running(words, env=variables | {"TMPDIR": scratch}, cwd=ROOT, stdout=log, stderr=log) as process,
    ):
        server = Server(port, key, process, Path(log.name))
        if wait:
            server.wait_until_ready()
        yield server


def random_export(folder, seed=0, *overrides, packed=False):
    """Writes an untrained model with the sizes of the recipe tiny-rl, and returns its folder."""
    import torch

    from k3train.config.loader import load_config
    from k3train.model.hf.load_save import filled_model
    from k3train.model.hf.writer import HFLayout
    from k3train.model.init import initialize
    from k3train.storage import locate

    config = load_config("tiny-rl", list(overrides)).model
    state = filled_model(config, lambda shards: initialize(shards, config, seed), torch.float32, qat=False).state_dict()
    HFLayout(config, torch.float32, packed=packed).write(locate(folder), lambda name, rows: state[name][rows])
    return folder
