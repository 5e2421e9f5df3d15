"""Runs a command on the simulated device, and fails if it left any finding."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.simulated_cuda import build, findings

HERE = Path(__file__).parent


def main(command):
    if not command:
        sys.exit("usage: python -m tests.simulated_cuda COMMAND...")
    paths = [str(HERE / "site"), str(HERE.parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "findings.jsonl")
        environment = {
            "PYTHONPATH": os.pathsep.join(paths),
            "TRITON_INTERPRET": "1",
            "DS_ACCELERATOR": "cpu",  # DeepSpeed would look for CUDA's toolkit. Its all-to-all needs no accelerator.
            build.LIBRARY_VARIABLE: str(build.driver_library()),
            findings.LOG_VARIABLE: str(log),
        }
        status = subprocess.run(command, env=os.environ | environment).returncode
        found = findings.take(log)
    for finding in found:
        print(f"simulated CUDA: {finding}", file=sys.stderr)
    sys.exit(status or (1 if found else 0))


main(sys.argv[1:])
