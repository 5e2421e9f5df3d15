"""The name under which `validation` imports the samplers' interface."""

from k3train.posttrain.rl.sampler import Sampler

RolloutEngine = Sampler
