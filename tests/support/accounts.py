"""Real Unix accounts without privileges: two colleagues in one group, and an outsider."""

import contextlib
import grp
import os
import pwd
import shutil
import site
import subprocess
import sys
import tempfile
import uuid
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from tests.support.services import ROOT, running


@dataclass
class Account:
    """A user whose umask leaves nothing to anyone else. `through` goes before each command, to run it elsewhere."""

    name: str
    home: Path
    python: str
    through: list = field(default_factory=list)

    def command(self, *words):
        user = pwd.getpwnam(self.name)
        variables = {
            "HOME": self.home,
            "XDG_CACHE_HOME": self.home,
            "USER": self.name,
            "LOGNAME": self.name,
            "PYTHONPATH": os.pathsep.join([str(ROOT), *_library_folders()]),
        }
        return [
            *self.through,
            *("setpriv", f"--reuid={user.pw_uid}", f"--regid={user.pw_gid}", "--init-groups", "env"),
            *(f"{name}={value}" for name, value in variables.items()),
            *("sh", "-c", 'umask 077; cd; exec "$@"', "sh", *map(str, words)),
        ]

    def run(self, *words):
        return subprocess.run(self.command(*words), capture_output=True, text=True)

    def k3(self, *arguments, status=0):
        """Returns all that the command printed."""
        done = self.run(self.python, "-m", "k3train", *arguments)
        assert done.returncode == status and "Traceback" not in done.stderr, done.stdout + done.stderr
        return done.stdout + done.stderr

    def started(self, *arguments):
        command = self.command(self.python, "-m", "k3train", *arguments)
        return running(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    def readable_in(self, folder):
        return self.run("find", folder, "-type", "f", "-readable").stdout.splitlines()


@dataclass
class Team:
    """`alice` and `bob` are in `group`, and `eve` is not. All may write in `folder`."""

    group: str
    folder: Path
    alice: Account
    bob: Account
    eve: Account

    @property
    def gid(self):
        return grp.getgrnam(self.group).gr_gid


def _library_folders():
    return [folder for folder in sys.path if Path(folder).name == "site-packages"] or site.getsitepackages()


@contextlib.contextmanager
def made_team():
    """Makes the accounts, and removes them afterwards."""
    if os.geteuid() != 0 or not (shutil.which("useradd") and shutil.which("setpriv")):
        pytest.skip("this needs root, useradd and setpriv, to make accounts")
    group = f"k3test-{uuid.uuid4().hex[:8]}"
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="k3-team-", dir="/tmp")))
        folder.chmod(0o777)
        subprocess.run(["groupadd", group], check=True)
        stack.callback(subprocess.run, ["groupdel", group], check=True)
        accounts = []
        for name, groups in (("alice", group), ("bob", group), ("eve", "")):
            account = Account(f"{group}-{name}", folder / f"home-{name}", sys.executable)
            options = ["--user-group", "--no-log-init", f"--groups={groups}", f"--home-dir={account.home}"]
            subprocess.run(["useradd", "--system", *options, account.name], check=True)
            stack.callback(subprocess.run, ["userdel", "--force", account.name], capture_output=True)
            account.home.mkdir(mode=0o700)
            shutil.chown(account.home, account.name)
            accounts.append(account)
        # The tests' own interpreter may lie in root's home.
        pythons = (sys.executable, "/usr/bin/python{}.{}".format(*sys.version_info))
        check = "import k3train.cli.main, pydantic"
        python = next((each for each in pythons if accounts[0].run(each, "-c", check).returncode == 0), None)
        if python is None:
            pytest.skip("other accounts can run neither this Python nor the system's with these packages")
        for account in accounts:
            account.python = python
        yield Team(group, folder, *accounts)


def readable_copy(dataset, folder):
    """Returns a copy of a dataset that every account can read."""
    copy = shutil.copytree(dataset, folder / "data", dirs_exist_ok=True)
    subprocess.run(["chmod", "-R", "a+rX", copy], check=True)
    return copy
