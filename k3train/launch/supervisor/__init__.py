"""The process that sees a run through its failures: it starts the agents, detects faults and restarts the ranks.

Start with `supervisor`, the main loop. `node_pool` tracks the nodes, and `restart_policy` decides what follows a fault.
"""
