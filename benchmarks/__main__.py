from __future__ import annotations

import importlib
import os
import sys
import tempfile
from pathlib import Path

NAMES = ("commands", "loader", "prepare", "release", "demo", "context", "scaling", "saving", "restart")

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(NAMES):
        sys.exit(f"no benchmark {', '.join(unknown)}; there are {', '.join(NAMES)}")
    os.environ["OMP_NUM_THREADS"] = "1"
    for name in sys.argv[1:] or NAMES:
        module = importlib.import_module(f"benchmarks.{name}")
        print(f"\n{name}: {module.__doc__}", flush=True)
        with tempfile.TemporaryDirectory(prefix="k3-benchmark-") as folder:
            module.main(Path(folder))
