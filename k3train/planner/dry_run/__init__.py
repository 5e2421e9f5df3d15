"""Runs a job's real step on tensors that have shapes and no values, and measures it."""
