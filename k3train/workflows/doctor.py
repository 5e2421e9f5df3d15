"""``k3 doctor``: describes this machine, and checks and times every kernel backend on it.

torch is imported inside the functions, since ``k3 doctor --cluster`` runs on a login node and needs only
`load_doctor_config`.
"""

from __future__ import annotations

import platform
import shutil
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from k3train.config import Config
from k3train.config.backends import check_backend
from k3train.config.parallel_checks import check_layout
from k3train.errors import K3Error
from k3train.launch.common.compile_caches import use_local_caches
from k3train.workflows.config_source import load_config_or_run, names_a_run

if TYPE_CHECKING:
    import torch

_SLURM_COMMANDS = ("sbatch", "srun", "squeue", "scontrol", "scancel")


def load_doctor_config(name: str, overrides: list[str]) -> Config:
    """Loads a recipe, a YAML file or a run's config, and checks the part of its layout that decides kernel sizes."""
    if not names_a_run(name):  # No data is read, so the config need not name any.
        overrides = ["data.sources=[builtin:python-stdlib]", *overrides]
    config = load_config_or_run(name, overrides)
    if config.parallel.dp or config.parallel.ep == config.parallel.replicas == 1:
        check_layout(config)
    else:
        # With parallel.dp unset, the size of the job is unknown. So the expert-parallel degree and the number of HSDP
        # replicas cannot be checked against it. They are left out, since the kernels' sizes do not depend on them.
        check_layout(config.replace(parallel={"ep": 1, "replicas": 1}))
    return config


def describe_machine() -> dict[str, Any]:
    """Returns the versions of Python and the libraries, the GPUs, and the paths of Slurm's commands."""
    use_local_caches()  # Before torch is imported.

    import torch

    from k3train.orchestrator.kernel_candidates import versions

    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    return {
        "python": platform.python_version(),
        **versions(),
        "gpus": [
            {"name": gpu.name, "capability": f"sm_{gpu.major}{gpu.minor}", "bytes": gpu.total_memory} for gpu in gpus
        ],
        "slurm": {command: shutil.which(command) for command in _SLURM_COMMANDS},
    }


def check_kernels(config: Config) -> dict[str, Any]:
    """Checks and times each backend of each operator. Returns the ``device``, the ``sizes`` and the ``kernels``."""
    from k3train.kernels.autoselect import limit_to_device
    from k3train.kernels.registry import OPERATORS
    from k3train.orchestrator.distributed import choose_device
    from k3train.orchestrator.kernel_candidates import device_name, rank_sizes

    device = choose_device(config, 0)
    check_backend(config, on_cpu=device.type == "cpu")
    sizes = limit_to_device(rank_sizes(config), device)
    kernels = [row for operator in OPERATORS for row in _try_backends(config, operator, device)]
    return {"device": device_name(device), "sizes": asdict(sizes), "kernels": kernels}


def _try_backends(config: Config, operator: str, device: torch.device) -> list[dict[str, Any]]:
    """Returns a row for each backend of an operator: its error and time, and whether a run would choose it."""
    import torch

    from k3train.kernels.launch_settings import trials_behind
    from k3train.kernels.trial_errors import TrialError
    from k3train.orchestrator.kernel_candidates import prescribed_backend, try_candidates, winner

    try:
        # The last argument is a callback for the start of each backend's trial, which is not needed here.
        trials = try_candidates(config, operator, device, lambda _: None)
    except torch.OutOfMemoryError:
        raise K3Error(f"the GPU has no room to try {operator}. Free it, or lower data.seq_len.") from None
    except TrialError as error:
        raise K3Error(f"{error}.") from None
    best = winner(config, trials).backend
    why_others_lose = "slower"
    if wanted := prescribed_backend(config, operator):
        why_others_lose = f"kernels.backend={wanted}"
    elif device.type == "cpu":
        best = "torch"
        why_others_lose = "a CPU uses torch"
    rows = []
    for trial in trials:
        row = asdict(trial)
        problem = row.pop("problem")
        row["chosen"] = trial.backend in trials_behind(best) and not problem
        row["why_not"] = None if row["chosen"] else problem or why_others_lose
        rows.append(row)
    return rows
