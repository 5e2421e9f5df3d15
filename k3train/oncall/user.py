"""Who gave a command, for the record of a decision."""

from __future__ import annotations

import getpass
import os
from contextlib import suppress


def user_name() -> str:
    with suppress(OSError, KeyError):
        return getpass.getuser()
    return f"user {os.getuid()}"
