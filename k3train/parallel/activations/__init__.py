"""Activation checkpointing, FP8 storage and offload to the host. Start with `policies.py`."""
