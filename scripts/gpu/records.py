"""How a part's tests and benchmarks tell `make gpu` what they find: as lines of JSON in a file that it names."""

from __future__ import annotations

import json
import os
from typing import Any

VARIABLE = "K3_GPU_RECORDS"


def send(record: dict[str, Any]) -> None:
    """Appends a test's outcome or a figure to that file. Outside `make gpu` it does nothing."""
    if path := os.environ.get(VARIABLE):
        with open(path, "a") as file:
            file.write(json.dumps(record, default=str) + "\n")
