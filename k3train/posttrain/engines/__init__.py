"""Talks to vLLM, the serving *engine*. Each of its servers is a *replica*. Nothing here imports torch.

`protocol` has the messages, and `client` sends them to the servers that `addresses` names. `dispatcher` watches the
replicas and deals rollouts to them. `check` tries them before a job queues.
"""
