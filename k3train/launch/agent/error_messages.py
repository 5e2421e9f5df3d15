"""Finds the cause in the error messages of torch, CUDA and NCCL, which bury it in advice and C++ frames."""

from __future__ import annotations

import re

_LONGEST_LINE = 1000
# The text after NCCL's "Last error:". That may be empty, so the look-ahead rules out what torch and C++ print next.
_LAST_ERROR = re.compile(r"Last error:\s*(?!\s|Exception raised from|frame #|\[rank\d+\]|terminate called)(.+)")
# These two match just before the reason for an abort. The first is for NCCL's watchdog and its heartbeat monitor, and
# the second for any other uncaught C++ exception.
_BY_WATCHDOG = re.compile(
    r"watchdog thread terminated with exception: |(?=Watchdog caught collective operation timeout)"
    r"|(?=Terminating the process after attempting to dump debug info)"
)
_UNCAUGHT = re.compile(r"what\(\): +(?!.*watchdog thread terminated with exception)")
# A line that no longer belongs to the message: a C++ or Python stack, or the next log entry.
_END_OF_MESSAGE = re.compile(r"(?m)^(Exception raised from|Fatal Python error|terminate called|\[rank\d+\]:\[)")
_LONGEST_MESSAGE = 8000
_MOST_REASONS = 16
# What a CUDA kernel prints at a device-side assert.
_FAILED_ASSERTION = re.compile(r"block: \[[\d, ]+\], thread: \[[\d, ]+\] (Assertion `.{0,300}?` failed)")


def summary_of(message: str) -> str:
    """Returns an error's first line, with NCCL's "Last error", which comes lines later and is the real cause."""
    first, _, rest = message.strip().partition("\n")
    summary = first[:_LONGEST_LINE].rstrip()
    if last_error := _LAST_ERROR.search(rest):
        return f"{summary.rstrip('.')}. Last error: {last_error[1][:_LONGEST_LINE].rstrip()}"
    return summary


def reasons_for_abort(errors: str) -> list[str]:
    """Returns the reasons for an abort in a dead rank's standard error, worded to follow the rank's name."""
    by_watchdog = [f"was aborted by NCCL's watchdog: {text}" for text in _messages_after(_BY_WATCHDOG, errors)]
    uncaught = [f"was aborted by an exception in C++: {text}" for text in _messages_after(_UNCAUGHT, errors)]
    return by_watchdog + uncaught


def _messages_after(marker: re.Pattern[str], errors: str) -> list[str]:
    """Returns a summary of the message that follows each match of `marker`."""
    starts = [match.end() for match in marker.finditer(errors)][:_MOST_REASONS]
    messages = (errors[start : start + _LONGEST_MESSAGE] for start in starts)
    return [summary_of(_END_OF_MESSAGE.split(message)[0]) for message in messages]


def with_failed_assertion(message: str, errors: str) -> str:
    """Adds to `message` the failed assertion that a kernel has printed in `errors`, if there is one.

    The error surfaces in the next CUDA call, such as one of cuBLAS, whose message may not mention the assertion.
    """
    if assertion := _FAILED_ASSERTION.search(errors):
        return f"{message.rstrip('.')} (device-side assert: {assertion[1]})"
    return message
