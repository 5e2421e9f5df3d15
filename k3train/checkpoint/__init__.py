"""Saves and loads sharded training state. Start with `manager.CheckpointManager`, which the trainer calls.

A checkpoint does not depend on the parallel layout that wrote it: it knows only tensor names and slices. It is kept in
up to three tiers: ``local`` (the nodes' memory or disks), ``shared`` (the run directory) and ``remote`` (usually S3).

A save passes through these modules:

1. `save_policy`: rank 0 decides that a save is due, and an all-reduce tells every rank.
2. `dcp`, `shards`: each rank copies its tensors into a snapshot in host memory. The step waits only for this.
3. `async_writer`, `local_tier`: a thread on each rank writes the snapshot to a file, and posts a receipt.
4. `commit`: a thread on rank 0 collects the receipts, writes the `index` and the manifest, and prunes.
5. `upload`: another thread on rank 0 has the ranks copy the checkpoint to the remote tier.

`resume` and `reader` load a checkpoint, and `export` converts one to the Hugging Face format. The `store` package
manages checkpoints as folders, and needs no torch.
"""
