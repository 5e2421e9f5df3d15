"""The generative reward model: a second model, behind an HTTP endpoint, compares the answers to a prompt.

`tournament` pairs the answers and scores them. For each pair, `client` sends a `prompt` through `endpoint` and parses a
`verdict`. `check` and `probe` test the judge before a job queues. Nothing here imports torch.
"""
