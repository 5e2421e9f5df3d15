"""Cost without a clock."""

import sys


def lines_run(work):
    """Of Python, in this thread."""
    count = 0
    before = sys.gettrace()

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return count
