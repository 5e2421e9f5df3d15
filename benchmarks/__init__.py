"""Figures, each beside what it is compared with in the same run. ``python -m benchmarks [NAME...]`` prints them."""
