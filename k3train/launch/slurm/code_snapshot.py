"""A copy of the code in the run directory, so that a run's jobs keep running the code that it was submitted with.

A snapshot is a folder ``code/DIGEST/``. It holds ``k3train/``, and in ``user-code/`` the user's own modules that the
config names, if there are any.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import xxhash
import yaml

from k3train.config import Config
from k3train.config.deferred import is_deferred, texts_in
from k3train.config.private import is_sensitive, private_values
from k3train.config.serialize import as_written, as_yaml, differences
from k3train.config.units import in_given_units
from k3train.config.yaml_reader import parse_file
from k3train.errors import EXIT_BAD_INPUT, InputError, K3Error, some
from k3train.launch.slurm import user_code
from k3train.launch.slurm.environment import for_sbatch
from k3train.monitoring.provenance import COMMIT_FILE, PACKAGE, code_digest, code_name, source_commit
from k3train.rundir import RunDir
from k3train.rundir.changes import planned_config
from k3train.rundir.group import USER_CODE, is_private
from k3train.rundir.jobs import last_job
from k3train.rundir.lease import latest_number
from k3train.rundir.parent import read_parent
from k3train.storage import sharing

_K3TRAIN_DIGEST_FILE = "K3TRAIN_DIGEST"  # Beside user code, where the folder's name is not the digest of k3train alone.
# Finds the snapshot's digest in a job's batch script.
_IN_SCRIPT = re.compile(r"^export PYTHONPATH=.*/code/([0-9a-f]{16})\b", re.MULTILINE)
# Runs a snapshot's own ``k3`` command, of whichever release. The arguments come on standard input, because any user
# can list those on a command line.
_MAIN = f"import json, sys; sys.argv[1:] = json.load(sys.stdin); from {PACKAGE.name}.cli.main import main; main()"
# The settings that request resources. Slurm shows their values to every user, so they are no secrets.
_RESOURCES = re.compile(
    r"slurm\.options\.(mem(-per-[cg]pu)?|gres|cpus-per-task|constraint|exclude|nodelist|reservation)"
)


@dataclass(frozen=True)
class CodeSnapshot:
    """A folder under ``code/``, named by the digest of all code in it."""

    folder: Path

    @classmethod
    def of_this_package(cls, run: RunDir, user_files: Mapping[Path, user_code.SourceFile]) -> CodeSnapshot:
        """Returns the snapshot that holds this k3train and `user_files`. It may not have been written yet."""
        if not user_files:
            return cls(run.path / "code" / code_digest())
        digest = xxhash.xxh3_64(code_digest().encode())
        for path, file in sorted(user_files.items()):
            digest.update(os.fsencode(f"{path}\0{file.link}\0{len(file.content)}\0") + file.content)
        return cls(run.path / "code" / digest.hexdigest())

    @classmethod
    def running(cls) -> CodeSnapshot:
        """Returns the snapshot that this process, which is part of a submitted job, has imported k3train from."""
        return cls(PACKAGE.parent)

    @classmethod
    def of_job(cls, run: RunDir, job_id: str) -> CodeSnapshot | None:
        """Returns the snapshot that a job of the run names in its script, if both are still there."""
        with suppress(OSError):
            script = (run.logs / "slurm" / f"{job_id}_submission.sh").read_text(errors="replace")
            named = _IN_SCRIPT.search(script)
            if named and (run.path / "code" / named[1] / PACKAGE.name).is_dir():
                return cls(run.path / "code" / named[1])
        return None

    @classmethod
    def of_last_job(cls, run: RunDir) -> CodeSnapshot | None:
        """Returns the snapshot that the run's last job names in its script, or else the last to be submitted.

        A branch that has not started has its parent's.
        """
        copies = [package.parent for package in run.path.glob(f"code/[!.]*/{PACKAGE.name}")]
        if not copies:
            return None
        job = last_job(run)
        if job is None and (latest_number(run) or not read_parent(run)):
            return None
        named = cls.of_job(run, job.id) if job else None
        return named or cls(max(copies, key=os.path.getmtime))

    def __str__(self) -> str:
        file = self.folder / COMMIT_FILE
        commit = file.read_text().strip() if file.is_file() else None
        return code_name(self.k3train_digest(), commit)

    @property
    def user_folder(self) -> Path:
        """The folder of the user's own modules. It exists only if the config names any."""
        return self.folder / USER_CODE

    @property
    def pins_user_code(self) -> bool:
        """Whether its k3train copies the user's modules when it submits a job. The first release did not."""
        return (self.folder / PACKAGE.name / "launch" / "slurm" / "user_code.py").is_file()

    @property
    def takes_changes(self) -> bool:
        """Whether its k3train has ``k3 change``."""
        return (self.folder / PACKAGE.name / "rundir" / "changes.py").is_file()

    @property
    def has_other_k3train(self) -> bool:
        """Whether its k3train is not the one that runs. One that was edited in place is still itself."""
        return self.k3train_digest() != code_digest() and not self.folder.samefile(PACKAGE.parent)

    def k3train_digest(self) -> str:
        """Returns the digest of its k3train alone, as `code_digest` gives it."""
        file = self.folder / _K3TRAIN_DIGEST_FILE
        return file.read_text() if file.is_file() else self.folder.name

    def python_path(self) -> str:
        """Returns the entries that go first on a job's ``PYTHONPATH``."""
        return f"{self.folder}{os.pathsep}{self.user_folder}"

    def write(self, user_files: Mapping[Path, user_code.SourceFile]) -> None:
        """Copies this package and `user_files` into the folder, unless that exists. It appears whole or not at all."""
        if not self.folder.exists():
            draft = self.folder.with_name(f".{uuid.uuid4().hex}")
            shutil.copytree(PACKAGE, draft / PACKAGE.name)
            (draft / COMMIT_FILE).write_text(source_commit() or "")
            if user_files:
                (draft / _K3TRAIN_DIGEST_FILE).write_text(code_digest())
                user_code.write_files(user_files, draft / USER_CODE)
            draft.rename(self.folder)
        with suppress(OSError):  # It may be a colleague's.
            os.utime(self.folder)

    def share(self) -> list[str]:
        """Opens the snapshot to the run's group, since copies keep their originals' modes. Returns warnings."""
        gid = sharing.shared_gid(self.folder.parent.parent)
        if gid is None:
            return []
        with suppress(PermissionError):  # It is a colleague's, and shared already.
            sharing.grant(self.folder, gid)
        sharing.grant_below(self.folder, gid, is_private)
        closed = [str(file) for file in self.user_folder.rglob("*") if file.is_file() and is_private(file, file.stat())]
        if not closed:
            return []
        return [f"only you can read {some(closed, 3)}, so no colleague can resume the run. If they may: chmod g+r"]

    def check_keeps_secrets(self, run: RunDir, config: Config, warn: Callable[[str], None]) -> None:
        """Refuses to hand a config's new private values to a k3train that would not keep them private.

        Private values are settings that may hold a secret, which the saved config has only as markers (see
        `config.private`). An older release saves them for all to read, and would take a marker for the value.
        """
        if (self.folder / PACKAGE.name / "config" / "private.py").is_file():
            return
        settings = parse_file(run.config_file.read_bytes(), str(run.config_file))
        saved = texts_in("", {setting.key: setting.value for setting in settings})
        wanted = texts_in("", as_written(config))
        private = {key: text for key, text in wanted.items() if private_values(key, text)}
        deferred = [key for key, text in (*saved.items(), *wanted.items()) if is_sensitive(key) and is_deferred(text)]
        earlier = set(texts_in("", as_written(run.config())).values())
        new = [key for key, text in private.items() if text not in earlier and not _RESOURCES.fullmatch(key)]
        if refused := list(dict.fromkeys(deferred + new)):
            raise InputError(
                f"the run's own copy of k3train ({self}) cannot keep {some(refused)} private. To go on with this "
                "k3train, which does, add --new-code."
            )
        if private:
            warn(f"the run's own k3train saves {some(private)} where others can read it. With --new-code it is private")

    def resume(self, run: RunDir, config: Config, flags: Sequence[str]) -> str:
        """Runs this snapshot's own ``k3 resume --slurm``, and returns what that printed.

        Only its k3train knows the config and the batch script that it needs.
        """
        overrides = _overrides(planned_config(run), config)
        done = self.call(["resume", str(run), *overrides, "--slurm", *flags], for_sbatch(config.slurm))
        if done.returncode:
            problem = done.stderr.strip().rpartition("error: ")[2][-2000:]
            error_class = InputError if done.returncode == EXIT_BAD_INPUT else K3Error
            raise error_class(
                f"the run's own copy of k3train ({self}) did not submit it: {problem.rstrip('.')}. To go on with this "
                "k3train instead, add --new-code."
            )
        return done.stdout

    def call(self, arguments: Sequence[str], environment: Mapping[str, str]) -> subprocess.CompletedProcess[str]:
        """Runs this snapshot's own ``k3`` command."""
        command = [sys.executable, "-P", "-c", _MAIN]
        paths = [self.python_path(), *filter(None, [os.environ.get("PYTHONPATH")])]
        variables = {**environment, "PYTHONPATH": os.pathsep.join(paths)}
        text = json.dumps(arguments)
        return subprocess.run(command, input=text, capture_output=True, text=True, errors="replace", env=variables)


def _overrides(saved: Config, config: Config) -> list[str]:
    """Returns the ``key=value`` arguments that turn the `saved` config into `config`."""
    changes = differences(*(yaml.safe_load(as_yaml(each)) for each in (saved, config)))
    values = {key: new for key, (_, new) in changes.items()}
    if values:
        # Unless they are given, these follow from other settings: the device from the GPUs, the steps from the stages.
        values.pop("train.steps", None)
        values |= {"train.device": config.train.device, "train.steps": config.train.steps}
        if config.optim.rewarm_steps is not None:  # A resume drops it unless it is given again.
            values["optim.rewarm_steps"] = config.optim.rewarm_steps
    return [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in in_given_units(values, config).items()]
