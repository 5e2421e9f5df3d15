"""What the supervisor, the agents and the ranks share: messages, faults, stacks and subprocess helpers."""
