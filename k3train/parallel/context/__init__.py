"""Context parallelism: each rank has two segments of every row, and the token mixers reach across."""
