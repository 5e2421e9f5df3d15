"""Names the user who gave a command, so that a rollback or an exclusion records who asked for it."""

from __future__ import annotations

import getpass
import os
from contextlib import suppress


def user_name() -> str:
    """Returns the login name, or the numeric user id where there is no name, as in some containers."""
    with suppress(OSError, KeyError):
        return getpass.getuser()
    return f"user {os.getuid()}"
