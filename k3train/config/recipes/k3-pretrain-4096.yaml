# k3-pretrain on 4,096 H100s: the same run, with its activations stored exactly. Set data.sources.
#
# Moonshot's: as in k3-pretrain.
# Ours: all that is below.
extends: k3-pretrain
train:
  eval_sequences: 4096
memory:
  activations: offload
  optimizer: device
slurm:
  nodes: 512
