"""The event that reports a failing metric sink."""

from __future__ import annotations

from k3train.rundir.events import Event


class SinkFailed(Event, kind="sink_failed"):
    """A metric sink raised, hung or crashed. It is recorded once for each outage."""

    sink: str
    reason: str
