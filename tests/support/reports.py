"""Makes the report of a run."""

from k3train.monitoring.history import RunHistory
from k3train.monitoring.report.report import Report
from k3train.monitoring.state import state_of


def report(run):
    return Report(RunHistory(run).update(), state_of(run))
