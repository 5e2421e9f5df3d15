"""Identifies the code that is running, and reads and writes ``attempts/N/origin.json``.

That file records which code an attempt ran, and when its launcher started and exited.
"""

from __future__ import annotations

import functools
import json
import os
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from k3train.errors import InputError
from k3train.rundir import RunDir
from k3train.rundir.events import CodeChanged
from k3train.rundir.lease import attempt_folder
from k3train.storage import locate

VERSION = 1
COMMIT_FILE = "COMMIT"  # It lies beside a job's snapshot of the package, and has the commit.
_FILE = "origin.json"
PACKAGE = Path(__file__).parents[1]


def read_origin(run: RunDir, attempt: int) -> dict[str, Any]:
    """Returns an attempt's record, or an empty dict if it cannot be read.

    It has any of `code` (the package's digest), `commit`, and the times `launched` and `left` of the launcher.
    """
    with suppress(OSError, InputError):
        value = locate(attempt_folder(run, attempt) / _FILE).read_json()
        return value if value.get("version") == VERSION else {}
    return {}


def add_to_origin(run: RunDir, attempt: int, **facts: Any) -> None:
    """Merges `facts` into an attempt's record. A failure to write is ignored."""
    with suppress(OSError):
        locate(attempt_folder(run, attempt) / _FILE).write_json(
            read_origin(run, attempt) | facts | {"version": VERSION}
        )


def process_began() -> float:
    """Returns when this process started, in seconds since 1970.

    It reads /proc, because psutil's answer goes through the boot time and is off by up to a second.
    """
    with suppress(OSError, AttributeError):
        # Field 22 is the start time, in clock ticks since boot. Field 2, the name in brackets, may contain spaces, so
        # the fields are counted from after it.
        ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
        return time.time() - max(time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK"), 0)
    return time.time()


@functools.cache
def code_digest() -> str:
    """Returns a hash of this package's files. Unlike a commit, it tells one edited checkout from another."""
    digest = xxhash.xxh3_64()
    for file in sorted(PACKAGE.rglob("*")):
        if "__pycache__" not in file.parts and file.is_file():
            digest.update(f"{file.relative_to(PACKAGE)}\0".encode() + file.read_bytes())
    return digest.hexdigest()


def code_name(digest: str | None, commit: str | None) -> str:
    """Describes a version of the code by its digest and its commit, as far as they are known."""
    parts = [f"code {digest}"] if digest else []
    if commit:
        parts.append(f"commit {commit[:12]}{', edited' if commit.endswith('-dirty') else ''}")
    return ", ".join(parts) or "unknown code"


def code_change(run: RunDir, attempt: int) -> CodeChanged | None:
    """Returns the event to record if `attempt` runs other code than the last attempt that has a record."""
    earlier = (read_origin(run, number) for number in range(attempt - 1, 0, -1))
    before = next(filter(None, earlier), None)
    now = read_origin(run, attempt)
    # A record with no digest is from a release that had none, and so from other code.
    if not (before and now) or before.get("code") == now["code"]:
        return None
    return CodeChanged(
        code=now["code"], commit=now["commit"], earlier_code=before.get("code"), earlier_commit=before.get("commit")
    )


def source_commit() -> str | None:
    """Returns this package's git commit, if it runs from a job's snapshot, a clone, or an install from a git URL."""
    from importlib.metadata import PackageNotFoundError, distribution

    root = PACKAGE.parent
    with suppress(OSError):
        return (root / COMMIT_FILE).read_text().strip() or None
    if (root / ".git").exists():
        # With all tags excluded, this prints the full hash, followed by "-dirty" if the checkout has been edited.
        command = ["git", "-C", str(root), "describe", "--always", "--abbrev=40", "--dirty", "--exclude=*"]
        with suppress(OSError, subprocess.SubprocessError):
            return subprocess.run(command, capture_output=True, text=True, timeout=5, check=True).stdout.strip()
    with suppress(PackageNotFoundError, KeyError, ValueError):
        return json.loads(distribution("k3train").read_text("direct_url.json") or "")["vcs_info"]["commit_id"]
    return None
