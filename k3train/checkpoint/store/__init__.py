"""Checkpoints as folders: their tiers, manifests, retention and rollbacks.

Nothing here imports torch, so commands on a login node can use it. Start with `tiers`.
"""
