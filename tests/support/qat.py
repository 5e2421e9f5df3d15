"""The gradients of quantization-aware training."""

from tests.support.ranks import new_module, snapshot


def gradients(config):
    module = new_module(config)
    module.start()
    before = snapshot(module.model.weights)
    loss = module.forward_backward()["loss"]
    assert all((shard.data.numpy() == before[name][2]).all() for name, shard in module.model.weights.items())
    return loss, snapshot(module.model.weights, module.model.gradients()), module.validate()
