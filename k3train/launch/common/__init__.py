"""What the supervisor, the agents and the ranks share: messages, stacks and subprocesses."""
