"""Checks what ``train.fp8_matmuls`` needs, without importing it."""

from __future__ import annotations

from k3train.config.backends import installed_version
from k3train.config.schema import Config
from k3train.errors import InputError

# The functions that are used are outside torchao's stable interface.
_TORCHAO_RELEASE = "0.18"


def check_torchao(config: Config) -> None:
    """Refuses a config with FP8 matmuls if torchao is missing, or is another release."""
    if not config.train.fp8_matmuls:
        return
    version = installed_version("torchao")
    if version is None or not version.startswith(f"{_TORCHAO_RELEASE}."):
        found = "it is not installed" if version is None else f"{version} is installed"
        raise InputError(
            f"train.fp8_matmuls=true needs torchao {_TORCHAO_RELEASE}, but {found}. "
            "Install it: pip install 'k3train[fp8]'"
        )
