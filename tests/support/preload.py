"""What the fork server imports once, so that a rank starts in milliseconds."""

import pytest  # noqa: F401
import safetensors.torch  # noqa: F401
import torch.distributed.pipelining  # noqa: F401

import tests.support.numerics
import tests.support.training  # noqa: F401
from k3train import load_config
from k3train.config.serialize import as_dict
from k3train.parallel.context.ulysses import import_deepspeed

# DeepSpeed fills this on first use, by running the C compiler. Each rank would do so again.
_ = import_deepspeed().ops.__compatible_ops__
as_dict(load_config("tiny"))  # Likewise pydantic's schemas.
