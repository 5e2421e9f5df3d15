"""Follows docs/tutorial.md: writes its files, runs its commands, and compares their output with what it shows.

A ``python`` or ``yaml`` block whose first line is ``# NAME`` is a file. In a ``console`` block, a line that begins with
``$`` is a command, and the lines under it must appear in its output, in that order. ``...`` stands for lines left out.
"""

import os
import re
import shlex
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.support.commands import K3, wait_for_step
from tests.support.services import ROOT, running

PAGE = (ROOT / "docs/tutorial.md").read_text()
PROGRAMS = {"k3": K3, "python": [sys.executable]}
SHOWN_HOST = "vm"
# What these print depends on the step that the run in the background has reached.
AT_ANY_STEP = ("k3 status", "k3 stop", "cat ", "k3 eval", "k3 checkpoint")


def blocks(language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```$", PAGE)


def commands():
    """Yields each command with the lines of output that the page shows for it."""
    for block in blocks("console"):
        for session in re.split(r"(?m)^\$ ", block.replace("\\\n", ""))[1:]:
            command, *shown = session.splitlines()
            yield command, [line for line in shown if line.strip() not in ("", "...")]


def stable_part(line, command):
    """Masks what differs from one machine or moment to the next: speeds, times, losses and the widths of columns."""
    line = re.sub(r"\S+ tokens/s", "N tokens/s", line)
    line = re.sub(r"\b[\d.]+ (s|min|h)\b", "TIME", line)
    line = re.sub(r"\d+\.\d+(e-\d+)?", "N", line)
    if command.startswith(AT_ANY_STEP):
        line = re.sub(r"\d+", "N", line)
    return " ".join(line.split())


def check_output(command, shown, output):
    output = output.replace(f" on {socket.gethostname()}\n", f" on {SHOWN_HOST}\n")
    remaining = iter(stable_part(line, command) for line in output.splitlines())
    for line in shown:
        assert stable_part(line, command) in remaining, f"{command} no longer prints\n{line}\nIt prints:\n{output}"


@pytest.mark.slow
def test_the_tutorial_works_as_shown(tmp_path):
    for text in blocks("python") + blocks("yaml"):
        (tmp_path / text.splitlines()[0].removeprefix("# ")).write_text(text)
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM_", "SBATCH_"))}
    options = {"cwd": tmp_path, "env": environment, "stderr": subprocess.STDOUT, "text": True}
    background = None
    with ExitStack() as stack:
        for command, shown in commands():
            program, *arguments = shlex.split(command)
            words = [*PROGRAMS.get(program, [program]), *arguments]
            if command.endswith("&"):
                *words, _redirect, log_name, _ampersand = words
                log = stack.enter_context(open(tmp_path / log_name, "w"))
                background = stack.enter_context(running(words, stdout=log, **options))
                wait_for_step(tmp_path / "runs/animals", 43, attempt=2)  # The page says to give it a few seconds.
                continue
            done = subprocess.run(words, stdout=subprocess.PIPE, **options)
            assert done.returncode == 0, f"{command}\n{done.stdout}"
            check_output(command, shown, done.stdout)
            if command.startswith("k3 stop"):
                assert background.wait(timeout=60) == 75
    assert (tmp_path / "exports/animals/config.json").is_file()
