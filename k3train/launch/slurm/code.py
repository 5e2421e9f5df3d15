"""A copy of k3train in the run directory, so that a run's jobs keep the code that it was first submitted with."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import yaml

from k3train.config import Config
from k3train.config.saving import as_yaml, differences
from k3train.errors import EXIT_BAD_INPUT, InputError, K3Error
from k3train.monitoring.origin import COMMIT_FILE, PACKAGE, code_digest, code_name, source_commit
from k3train.rundir import RunDir
from k3train.rundir.jobs import last_job

_IN_SCRIPT = re.compile(r"^export PYTHONPATH=.*/code/([0-9a-f]{16})\b", re.MULTILINE)


@dataclass(frozen=True)
class CodeCopy:
    """A folder under ``code/``, named by the digest of the package in it."""

    folder: Path

    @classmethod
    def of_this_package(cls, run: RunDir) -> CodeCopy:
        return cls(run.path / "code" / code_digest())

    @classmethod
    def of_last_job(cls, run: RunDir) -> CodeCopy | None:
        """The copy that the run last ran on Slurm: the one in that job's script, or else the last to be submitted."""
        copies = {package.parent.name: package.parent for package in run.path.glob(f"code/[!.]*/{PACKAGE.name}")}
        if not (copies and (job := last_job(run))):
            return None
        with suppress(OSError):
            script = (run.logs / "slurm" / f"{job.id}_submission.sh").read_text(errors="replace")
            if (named := _IN_SCRIPT.search(script)) and named[1] in copies:
                return cls(copies[named[1]])
        return cls(max(copies.values(), key=os.path.getmtime))

    def __str__(self) -> str:
        file = self.folder / COMMIT_FILE
        commit = file.read_text().strip() if file.is_file() else None
        return code_name(self.folder.name, commit)

    def write(self) -> None:
        """Copies this package into the folder, unless it is there."""
        if not self.folder.exists():
            draft = self.folder.with_name(f".{uuid.uuid4().hex}")
            shutil.copytree(PACKAGE, draft / PACKAGE.name)
            (draft / COMMIT_FILE).write_text(source_commit() or "")
            draft.rename(self.folder)
        with suppress(OSError):  # It may be a colleague's.
            os.utime(self.folder)

    def resume(self, run: RunDir, config: Config, flags: Sequence[str]) -> str:
        """Runs this copy's own ``k3 resume --slurm``, since only it knows the config and the script that it needs."""
        overrides = _overrides(run.config(), config)
        command = [sys.executable, "-P", "-m", PACKAGE.name, "resume", str(run), *overrides, "--slurm", *flags]
        paths = [str(self.folder), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment)
        if done.returncode:
            problem = done.stderr.strip().rpartition("error: ")[2][-2000:]
            raise (InputError if done.returncode == EXIT_BAD_INPUT else K3Error)(
                f"the run's own copy of k3train ({self}) did not submit it: {problem.rstrip('.')}. To go on with this "
                "k3train instead, add --new-code."
            )
        return done.stdout


def _overrides(saved: Config, config: Config) -> list[str]:
    """The ``key=value`` words that turn one config into the other."""
    changes = differences(*(yaml.safe_load(as_yaml(each)) for each in (saved, config)))
    values = {key: new for key, (_, new) in changes.items()}
    if values:
        # Unless they are given, these follow from other settings: the device from the GPUs, the steps from the stages.
        values.pop("train.steps", None)
        values |= {"train.device": config.train.device, "train.steps": config.train.steps}
    return [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in values.items()]
