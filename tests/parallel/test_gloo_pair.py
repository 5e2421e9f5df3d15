"""Two ranks on gloo use neither its all-gather nor its reduce-scatter. The layouts' tests hold the results."""

from torch.utils._python_dispatch import TorchDispatchMode

from k3train import load_config
from tests.support.ranks import new_module, on_ranks


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "c10d":
            self.names.add(function.overloadpacket.__name__)
        return function(*args, **(kwargs or {}))


def collectives_of_both_passes(config):
    module = new_module(config)
    module.start()
    with Collectives() as seen:
        module.forward_backward()
    return seen.names


def test_tensor_parallelism_and_fsdp_swap_one_message():
    """Under tp alone, FSDP shards the experts over the same two ranks."""
    config = load_config("tiny", ["model.num_hidden_layers=2", "data.seq_len=16", "parallel.tp=2"])
    assert on_ranks(2, collectives_of_both_passes, config)[0] == {"alltoall_base_", "allreduce_"}
