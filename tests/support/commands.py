"""The k3 command, as a user runs it."""

import json
import os
import subprocess
import sys

from k3train.monitoring.event_text import event_line
from k3train.rundir import RunDir
from k3train.rundir.events import from_entry
from k3train.rundir.journal import Journal
from tests.support.services import running, wait_for

K3 = [sys.executable, "-m", "k3train"]
# tiny, cut down to a step of a few hundredths of a second.
QUICK = [
    "model.num_hidden_layers=2",
    "model.attn_res_block_size=1",
    "data.seq_len=32",
    "train.global_batch=2",
    "train.eval_sequences=2",
]


def k3(*arguments, status=0, env=None, cwd=None):
    done = subprocess.run(
        [*K3, *map(str, arguments)], capture_output=True, text=True, env=os.environ | (env or {}), cwd=cwd
    )
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


def k3_json(*arguments, **options):
    return json.loads(k3(*arguments, "--json", **options).stdout)


def refusal(*arguments, **options):
    return k3(*arguments, status=2, **options).stderr


def started(*arguments):
    return running([*K3, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def last_step(run, attempt):
    line = next(RunDir(run).metrics.backward(), {})
    return line["step"] if line.get("attempt") == attempt else 0


def wait_for_step(run, step, attempt=1):
    wait_for(lambda: last_step(run, attempt) >= step, f"step {step} of attempt {attempt}", pause=0.01)


def training(run, data, *more):
    return ["train", "tiny", *QUICK, f"run.dir={run}", f"data.sources=[{data}]", "mlflow.enabled=false", *more]


def submission(run, data, *more):
    nodes = ["slurm.nodes=2", "slurm.gpus_per_node=0", "slurm.ranks_per_node=1"]
    return ["submit", "tiny", *QUICK, *nodes, f"run.dir={run}", f"data.sources=[{data}]", *more]


def events(run, kind, **details):
    """The lines of the journal as they were written. Each must also read as its record."""
    lines = Journal(RunDir(run).events.path, dict, dict).entries()
    assert [line for line in lines if from_entry(line) is None] == []
    return [line for line in lines if (details | {"kind": kind}).items() <= line.items()]


def words_of(line):
    return event_line(from_entry(line))


def exact(lines):
    """What must repeat bit for bit."""
    return [[line[key] for key in ("step", "loss", "grad_norm", "lr", "tokens", "batch_hash")] for line in lines]
