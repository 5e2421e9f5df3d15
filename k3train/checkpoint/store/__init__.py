"""Checkpoints as folders: their tiers, manifests and retention. Nothing here imports torch."""
