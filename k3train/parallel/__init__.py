"""Data, tensor, context, expert and pipeline parallelism. `parallelize.ParallelModel` puts them together."""
