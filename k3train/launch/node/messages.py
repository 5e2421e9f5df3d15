"""Finds the cause in the error messages of torch, CUDA and NCCL, which bury it in advice and C++ frames."""

from __future__ import annotations

import re

_LONGEST_LINE = 1000
_LAST_ERROR = re.compile(r"Last error:\s*(?!\s|Exception raised from|frame #|\[rank\d+\]|terminate called)(.+)")


def summary_of(message: str) -> str:
    """An error's first line, with NCCL's "Last error", which comes lines later and is the real cause."""
    first, _, rest = message.strip().partition("\n")
    summary = first[:_LONGEST_LINE].rstrip()
    if last_error := _LAST_ERROR.search(rest):
        return f"{summary.rstrip('.')}. Last error: {last_error[1][:_LONGEST_LINE].rstrip()}"
    return summary
