"""What runs on each node: an agent that keeps torch loaded, and the ranks that it forks."""
