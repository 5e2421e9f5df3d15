"""K3's operators as functions of tensors, each with several interchangeable backends.

    reference/   PyTorch. It runs anywhere, documents each operator's contract, and is what the others must match.
    triton/      Our Triton kernels, under the same module names and signatures.
    fla/         Adapters for flash-linear-attention's Kimi Delta Attention (KDA) and Attention Residuals (AttnRes).
    cudnn/, flash3/, flash4/, flash_kda/
                 Adapters for those libraries' attention and KDA. libraries/ has what all adapters share.
    registry     `ops`, through which the model calls the backend that was selected.
    autoselect   Checks and times the backends on this device.

Letters in shapes: B sequences (the rows of a batch), T tokens of a sequence, H heads, D channels of a query or key
head, Dv channels of a value head, d the hidden size, E experts, N chunks, C tokens of a chunk. A name that begins with
`d_` is the gradient of the loss with respect to the rest of the name.
"""

from k3train.kernels.public_kda import kda

__all__ = ["kda"]
