"""A simulated CUDA device for the CPU build of torch: real values, and CUDA's and NCCL's rules.

``python -m tests.simulated_cuda COMMAND...`` runs a command so that every Python process under it sees eight GPUs.
It fails if any of them broke a rule. docs/simulator.md says what is checked, and what cannot be.

Nothing here may import torch as this package is imported: the driver has to be loaded first.
"""
