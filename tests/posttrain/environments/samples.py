"""Environments as users write them, the faulty ones too."""

from __future__ import annotations

import ctypes
import os
import random
import subprocess
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

import k3train

if TYPE_CHECKING:
    from decimal import Decimal


class Obedient(k3train.Environment):
    """It does what a reply's text says."""

    def __init__(
        self, folder: Path = Path(), size: int = 3, rates: tuple[float, ...] = (), exact: Decimal | None = None
    ):
        print("made")
        if (folder / "broken").exists():
            raise RuntimeError("the database is down")
        self.folder = folder
        self.size = size
        self.options = [size, rates, exact]

    def __len__(self):
        return self.size

    def start(self, index):
        self.state = {"steps": 0, "score": index, "options": self.options}
        return k3train.Problem([{"role": "user", "content": f"Problem {index}"}], max_turns=3, max_tokens=9)

    def step(self, reply):
        self.state["steps"] += 1
        order, _, argument = reply["content"].partition(" ")
        return getattr(self, order)(argument)

    def verify(self):
        return float(self.state["score"])

    def pid(self, _):
        return str(os.getpid())

    def modules(self, _):
        return " ".join(sys.modules)

    def note(self, text):
        name, _, seconds = text.partition(" ")
        with open(self.folder / "notes", "a") as notes:
            notes.write(f"{name}\n")
        time.sleep(float(seconds or 0))
        return name

    def sleep(self, seconds):
        time.sleep(float(seconds))
        return "slept"

    def spin(self, _):
        children = [subprocess.Popen(["sleep", "600"], start_new_session=alone) for alone in (False, bool(_))]
        (self.folder / "new").write_text(" ".join(map(str, [os.getpid(), *(child.pid for child in children)])))
        (self.folder / "new").rename(self.folder / "pids")
        sum(range(10**15))  # It never lets go of the interpreter.

    def chatter(self, _):
        print('[1, "forged"]')
        os.system("echo more")
        return f"read {sys.stdin.read()!r}"

    def throw(self, _):
        return {}["missing"]

    def exit(self, _):
        sys.exit(3)

    def crash(self, _):
        ctypes.CDLL(None).kill(os.getpid(), 9)

    def score(self, text):
        self.state["score"] = text

    def keep(self, kind):
        self.state["kept"] = {"set": {1}, "keys": {1: 2}, "nan": float("nan")}[kind]

    def give(self, kind):
        tool = {"role": "tool", "tool_call_id": "7", "content": "x"}
        return {"number": 3, "role": [{"role": "assistant", "content": "x"}], "id": [tool]}[kind]


class Needy(Obedient):
    def __init__(self, path: str, level: int):
        os._exit(level)


class Restless(Obedient):
    def start(self, index):
        self.state = random.random()
        return k3train.Problem("text")


class Stateless(Obedient):
    def start(self, index):
        return k3train.Problem("text")


class Unfinished(k3train.Environment):
    def __len__(self):
        return 1


def trap():
    raise SystemExit("a config made this run")
