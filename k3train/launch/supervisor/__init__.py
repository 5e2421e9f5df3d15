"""The process that sees a run through its failures: it starts the agents, detects faults and restarts the ranks."""
