"""K3's recipe: Per-Head Muon, AdamW, QK-Clip, Quantile Balancing, gradient clipping and the schedule."""
