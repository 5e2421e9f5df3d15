"""Checks ``train.callbacks`` and ``train.loss`` before a run starts or queues.

The user's modules are imported in a process of their own. They often import torch, which the caller must stay free of.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys

from k3train.config import Config
from k3train.config.deferred import check_complete
from k3train.config.plugins import PluginConfig
from k3train.errors import InputError
from k3train.orchestrator.callbacks.base import Callback
from k3train.orchestrator.losses.base import Loss
from k3train.plugins import check_plugin

_LOSS_KEY = "train.loss"
_SHOWN_CHARACTERS = 500


def check_train_plugins(config: Config) -> None:
    """Refuses a callback or a loss that cannot be imported, or that does not take its options."""
    plugins = {f"train.callbacks.{index}": plugin for index, plugin in enumerate(config.train.callbacks)}
    if config.train.loss:
        plugins[_LOSS_KEY] = config.train.loss
    if not plugins:
        return
    for key, plugin in plugins.items():
        check_complete(f"{key}.options", plugin.options)
    names = ", ".join(dict.fromkeys(plugin.class_name for plugin in plugins.values()))
    # The options may be secrets, and any user can list a process's arguments, so they go by standard input.
    request = json.dumps({key: plugin.model_dump(mode="json") for key, plugin in plugins.items()})
    # The caller may have put the run's own copy of the modules first on its path.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    timeout = config.resilience.start_timeout_seconds
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            input=request,
            env=environment,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout,
        )
    except subprocess.TimeoutExpired:
        raise InputError(f"importing {names} took longer than resilience.start_timeout_seconds={timeout:g}") from None
    if done.stdout:
        raise InputError(done.stdout)
    if done.returncode:
        output = done.stderr.strip()[-_SHOWN_CHARACTERS:]
        raise InputError(f"importing {names} ended its process with status {done.returncode}. {output}".strip())


def _main() -> None:
    """Checks the plugins on standard input, and writes the first problem to standard output."""
    result = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # What the user's modules print must not be read as a problem.
    try:
        for key, values in json.load(sys.stdin).items():
            base: type = Loss if key == _LOSS_KEY else Callback
            check_plugin(key, PluginConfig.model_validate(values), base)
    except InputError as error:
        result.write(str(error))
    result.close()
    os._exit(0)  # This does not wait for any thread that an import has started.


if __name__ == "__main__":
    _main()
