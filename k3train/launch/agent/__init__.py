"""What runs on each node: an agent that keeps torch loaded, and the ranks that it forks.

`main` starts the process and `agent` is its loop. `workers` watches the ranks from outside; `worker` and `tasks` run
inside each.
"""
