"""K3's optimizer: Per-Head Muon, AdamW, QK-Clip, Quantile Balancing, gradient clipping and the learning rate.

`optimizer.Optimizer` puts them together.
"""
