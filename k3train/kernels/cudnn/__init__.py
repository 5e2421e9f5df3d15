"""Adapters for the attention and the Kimi Delta Attention of NVIDIA's cuDNN frontend."""
