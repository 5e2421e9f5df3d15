"""Copies a run's metrics, events and files into MLflow."""
