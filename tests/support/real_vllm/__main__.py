"""Runs ``vllm serve`` with the plugin registered, and with a config that vLLM's CPU build accepts."""

import json
import os
import socket
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

_ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # The worker runs in the engine's process, which saves one start of Python.
}
_FLAGS = [
    "--enforce-eager",
    "--distributed-executor-backend=uni",
    "--dtype=float32",  # That of the logits. The plugin's model has the folder's own dtype.
    "--block-size=32",
    f"--kv-cache-memory-bytes={32 << 20}",
    "--disable-uvicorn-access-log",
]


def _write_distribution(folder, name, release, entry_points=""):
    info = folder / f"{name}-{release}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {release}\n")
    (info / "entry_points.txt").write_text(entry_points)


def _write_config(folder, model):
    """Describes one small attention layer, for which vLLM then allocates cache blocks."""
    text = json.loads(Path(model, "config.json").read_text())["text_config"]
    sizes = {"hidden_size": 64, "num_attention_heads": 1, "num_hidden_layers": 1, "max_position_embeddings": 4096}
    values = {"architectures": ["PluginK3"], "model_type": "llama", "vocab_size": text["vocab_size"], **sizes}
    (folder / "config.json").write_text(json.dumps(values))


def main():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("The real vLLM runs only in a network namespace that has nothing but loopback: make test-peers")
    with tempfile.TemporaryDirectory(prefix="k3-vllm-") as name:
        folder = Path(name)
        # The CPU build has another name, but its command asks for the version of "vllm".
        _write_distribution(folder, "vllm", f"{version('vllm-cpu')}+cpu")
        _write_distribution(folder, "k3_plugin", "1", f"[vllm.general_plugins]\nk3 = {__package__}.plugin:register\n")
        _write_config(folder, sys.argv[2])
        paths = [name, str(Path(__file__).parents[3]), os.environ.get("PYTHONPATH")]
        os.environ.update(_ENVIRONMENT, PYTHONPATH=os.pathsep.join(filter(None, paths)))
        sys.path.insert(0, name)
        sys.argv[3:3] = [*_FLAGS, f"--hf-config-path={folder}"]
        from vllm.entrypoints.cli.main import main as run_vllm

        run_vllm()


if __name__ == "__main__":
    main()
