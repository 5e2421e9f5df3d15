"""Dividing the slow tests into shares of about equal time, and finding a commit's share."""

import hashlib
import math
import subprocess
from pathlib import Path


def _digest(data):
    """A number that, unlike Python's hash(), is the same in every process."""
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "big")


class Shares:
    """The fewest shares of about `limit` seconds, numbered from 1, that hold all of the names in `seconds`.

    They follow from those recorded times alone, so no new test moves another, and any subset of the tests agrees on
    them. What takes longer than `limit` by itself has a share to itself.
    """

    def __init__(self, seconds, limit):
        total = sum(min(each, limit) for each in seconds.values())
        self.count = max(1, math.ceil(total / limit))
        self.seconds = dict.fromkeys(range(1, self.count + 1), 0.0)
        self._recorded = {}
        for name in sorted(seconds, key=lambda name: (-seconds[name], name)):
            lightest = min(self.seconds, key=self.seconds.get)
            self._recorded[name] = lightest
            self.seconds[lightest] += seconds[name]

    def share_of(self, name):
        """The share that holds `name`. Names with no recorded time are spread by their hashes."""
        return self._recorded.get(name) or _digest(name.encode()) % self.count + 1


def _git(root, *arguments):
    return subprocess.run(["git", *arguments], cwd=root, capture_output=True, text=True, check=True).stdout.strip()


def _count_commits(root):
    """The commits that lead to HEAD, or None where `root` does not have their whole history."""
    try:
        is_own = Path(_git(root, "rev-parse", "--show-toplevel")).samefile(root)
        is_shallow = _git(root, "rev-parse", "--is-shallow-repository") == "true"
        count = int(_git(root, "rev-list", "--count", "--first-parent", "HEAD"))
    except (OSError, subprocess.CalledProcessError):
        return None
    # A tree that is committed afresh for each run has one commit every time.
    return count if is_own and not is_shallow and count > 1 else None


def _digest_sources(root):
    files = sorted(file for folder in ("k3train", "tests") for file in (root / folder).rglob("*.py"))
    return _digest(b"".join(file.read_bytes() for file in files))


def share_of_commit(root, count):
    """Which of `count` shares the checkout at `root` runs: the one after its parent commit's.

    Without a history, the contents of the Python files decide.
    """
    return (_count_commits(root) or _digest_sources(root)) % count + 1
