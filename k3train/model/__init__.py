"""Kimi K3 as plain PyTorch modules. Start with `k3.py` (the whole model) and `backbone.py` (one layer).

Letters in shapes: B sequences, T tokens, d the model's width, H heads, D a head's width, E experts, k experts per token
and V the vocabulary.

Nothing here knows of ranks, and no module assumes how many heads, experts or tokens it holds. So `k3train.parallel` can
shard the weights, build a range of the layers, and assign its own objects to these injection points:

    `module.tp`: tensor parallelism's collectives (`injection.py`)
    `module.activations`: activation checkpointing, FP8 storage and offload (`injection.py`)
    `Embedding.lookup`, `LMHead.vocab_shard`: a part of the vocabulary
    `KDACore.recurrence`, `MLA.attend`: context parallelism, and the caches of generation
    `LatentMoE.dispatch`: expert parallelism
    `module.matmuls`: weight gradients that are summed in float32 or deferred (`injection.py`)

`k3train.config.parameters` lists every parameter with its sharding, optimizer and Hugging Face name.
"""
