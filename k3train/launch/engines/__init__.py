"""Starts the vLLM servers of ``rl.engine.replicas`` within a job, and keeps them alive.

`pool` is the supervisor's side. On each node of a replica, an *engine agent* (`agent`) runs vLLM with the `command`
and watches its `health`. `checks` finds mistakes before the queue. `server_path/` is for the server's own Python.
"""
