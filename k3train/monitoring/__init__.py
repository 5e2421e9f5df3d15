"""Shows a run in the terminal, a report, MLflow, metric sinks and alerts, and detects loss spikes and stragglers.

The displays read the run's metrics log and event log from outside the ranks, so none of them can hold up a step.
"""
