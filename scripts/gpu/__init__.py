"""`make gpu` and `make gpu-kit`, which docs/gpu.md describes."""
