"""Wraps the model for a layout of ranks. `sharded.ShardedModel` puts the kinds of parallelism together."""
