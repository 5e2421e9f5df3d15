"""``k3 compare``: runs side by side, a scaling law for each ladder among them, and the compute multipliers."""
