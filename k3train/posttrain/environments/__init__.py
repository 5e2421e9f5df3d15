"""RL environments, and the worker processes in which they run. Nothing here imports torch.

- `interface` is what users implement, and `tools` turns their methods into tools.
- `pool` is a rank's side: it sends `protocol` messages through `worker_process` to each `worker`, which builds the
  environments with `loading` and calls them through `dispatch`. `scores` checks what a verifier returns.
- `answers`, `builtin` and `mailbox` are the environments that ship. `problem_file` reads problems for `answers`, and
  `answer_matching` checks the replies.
"""
