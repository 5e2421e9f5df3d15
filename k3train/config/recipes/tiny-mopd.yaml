# Distils the two experts of k3 chain into its SFT model; k3 chain --until down makes all three.
extends: tiny-expert
rl:
  tasks:
    - {path: builtin:sorting, options: {way: up}, domain: up}
    - {path: builtin:sorting, options: {way: down}, domain: down}
  prompts: 32
  answers: 1
distill:
  teachers:
    - {path: runs/chain/up, domain: up}
    - {path: runs/chain/down, domain: down}
  keep_on_host: true
train:
  steps: 100
  eval_every_steps: 50
optim:
  lr: 2e-3
