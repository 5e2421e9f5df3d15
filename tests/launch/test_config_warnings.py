"""What is pointed out before a run starts."""

from k3train import load_config
from k3train.launch.validate import idle_settings


def test_a_memory_policy_that_nothing_would_follow_is_pointed_out():
    def idle(*settings, recipe="tiny"):
        return [warning.split()[0] for warning in idle_settings(load_config(recipe, settings))]

    assert idle("memory.kda=fp8", "memory.vision=fp8") == ["memory.vision"]
    assert idle("memory.kda=fp8", "memory.vision=fp8", "memory.activations=recompute", recipe="tiny-vision") == [
        "memory.kda"
    ]
