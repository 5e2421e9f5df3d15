"""Context parallelism: each rank has two segments of every sequence, and KDA and MLA communicate across ranks."""
