"""K3's operators, as functions of tensors.

Shapes: B rows, T tokens, H heads, D channels of a head, E experts, N chunks, C tokens of a chunk.
"""

from k3train.kernels.reference.kda import kda

__all__ = ["kda"]
