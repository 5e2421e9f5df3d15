"""Pipeline parallelism, of which one stage on one rank is the plain case: gradient accumulation."""
