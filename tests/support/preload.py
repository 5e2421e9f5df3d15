"""What the fork server imports once, so that a rank starts in milliseconds."""

import pytest  # noqa: F401
import safetensors.torch  # noqa: F401
import torch.distributed.pipelining  # noqa: F401

import k3train.orchestrator.loop  # noqa: F401
from k3train.parallel.context.ulysses import import_deepspeed

import_deepspeed()
