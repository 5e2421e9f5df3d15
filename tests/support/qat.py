"""The gradients of quantization-aware training."""

from tests.support.ranks import new_module, snapshot


def gradients(config):
    trainer = new_module(config)
    trainer.start()
    before = snapshot(trainer.model.weights)
    loss = trainer.forward_backward()["loss"]
    assert all((shard.data.numpy() == before[name][2]).all() for name, shard in trainer.model.weights.items())
    return loss, snapshot(trainer.model.weights, trainer.model.gradients()), trainer.validate()
