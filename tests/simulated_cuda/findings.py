"""The log of broken rules, which all processes of a run share.

A finding is logged even where it is also raised, since the product may catch an error, or restart after it.
"""

import json
import os
import sys
from dataclasses import asdict, dataclass
from enum import StrEnum
from pathlib import Path

LOG_VARIABLE = "SIMULATED_CUDA_FINDINGS"
_SIMULATOR = str(Path(__file__).parent)
_ROOT = f"{Path(__file__).parents[2]}/"
_PROJECT = (f"{_ROOT}k3train/", f"{_ROOT}tests/", f"{_ROOT}benchmarks/")


class Kind(StrEnum):
    MIXED_DEVICES = "mixed devices"
    REFUSED = "refused by CUDA"
    RACE = "race between streams"
    EARLY_REUSE = "memory reused too early"
    COPY_IN_FLIGHT = "host access to a copy in flight"
    NCCL_RULE = "breach of NCCL's rules"
    MISMATCH = "ranks in different collectives"


@dataclass(frozen=True)
class Finding:
    kind: str
    message: str

    def __str__(self):
        return f"{self.kind}: {self.message}"


_logged = set()


def call_site():
    """The innermost line of the project's own code in this thread, or else that of a library."""
    frame = sys._getframe(1)
    library = None
    while frame:
        file = frame.f_code.co_filename
        if not file.startswith(_SIMULATOR):
            if file.startswith(_PROJECT):
                return f"{file.removeprefix(_ROOT)}:{frame.f_lineno}"
            if library is None and not file.endswith(("/_ops.py", "/weakref.py")):
                library = f"{file.rpartition('site-packages/')[2]}:{frame.f_lineno}"
        frame = frame.f_back
    return library or "autograd's engine"


def report(kind, message):
    """Logs a fault that a real GPU would pass over in silence."""
    finding = Finding(kind, message)
    if finding not in _logged:
        _logged.add(finding)
        with open(os.environ[LOG_VARIABLE], "a") as log:
            log.write(json.dumps(asdict(finding)) + "\n")


def refuse(kind, message, error=RuntimeError):
    """Logs a fault, and raises it as CUDA or NCCL would."""
    report(kind, f"{message}, at {call_site()}")
    raise error(message)


def take(log):
    """The distinct findings in a log, which is then empty."""
    if not log.exists():
        return []
    lines = log.read_text().splitlines()
    log.unlink()
    return [Finding(**json.loads(line)) for line in dict.fromkeys(lines)]
