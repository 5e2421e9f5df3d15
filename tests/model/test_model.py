import itertools
import re
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import k3train.model
from k3train import load_model
from k3train.kernels.reference.router import choose_experts
from k3train.model.balancing import BINS, RouterStats, balanced_bias
from k3train.model.init import initialize
from k3train.model.shard import TensorShard, whole_shards
from tests.support.numerics import GOLDEN, error, golden, new_model


class OperationCounter(TorchDispatchMode):
    """Counts the operations, and records the size of the largest tensor that any makes."""

    calls = 0
    largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        sizes = [x.untyped_storage().nbytes() for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        self.calls += 1
        self.largest = max([self.largest, *sizes])
        return result


def count_operations(model, length, **options):
    with OperationCounter() as counter:
        model(torch.randint(256, (1, length)), **options).sum().backward()
    return counter


def slowly_decaying():
    model = load_model(GOLDEN / "a")
    for name, parameter in model.named_parameters():
        if name.endswith("dt_bias"):
            parameter.data.fill_(-9.0)
    return model


def test_packed_documents_are_as_if_alone():
    model = slowly_decaying()
    ids = golden("a")["input_ids"][:, :40]
    edges = [0, 1, 3, 16, 17, 40, 55, 80]
    alone = [model(ids.flatten()[None, start:stop])[0] for start, stop in itertools.pairwise(edges)]
    assert error(model(ids, cu_seqlens=torch.tensor(edges)).flatten(0, 1), torch.cat(alone)) < 1e-4
    assert error(model(ids).flatten(0, 1), torch.cat(alone)) > 1e-2


@pytest.mark.parametrize("packed", [False, True])
def test_no_buffer_grows_with_the_square_of_the_length(packed):
    model = new_model("model.num_hidden_layers=2")
    model.layers["1"].self_attn.peak_scores = torch.zeros(4)
    short, long = (
        count_operations(model, n, cu_seqlens=[0, 5, n // 4, n] if packed else None).largest for n in (1024, 4096)
    )
    assert long < 4.5 * short


def test_the_work_does_not_loop_over_experts():
    few, many = (
        count_operations(new_model("model.num_hidden_layers=2", f"model.num_experts={n}"), 16).calls for n in (4, 64)
    )
    assert few == many


def test_initialisation_fills_everything_and_follows_the_seed():
    model = new_model("model.preset=tiny-vision", "model.num_nextn_predict_layers=1")
    other_seed = new_model(seed=1)
    first = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for tensor in model.state_dict().values():
        tensor.fill_(torch.nan)
    initialize(whole_shards(model), model.config, 0)
    assert all(torch.equal(tensor, first[name]) for name, tensor in model.state_dict().items())
    assert not torch.equal(other_seed.lm_head.weight, model.lm_head.weight)
    assert not torch.equal(model.embed_tokens.weight, model.lm_head.weight)
    assert model.lm_head.weight.std().item() == pytest.approx(0.02, rel=0.03)
    steps = torch.nn.functional.softplus(first["layers.0.self_attn.core.dt_bias"])
    assert 0.001 <= steps.min() < 0.003 and 0.03 < steps.max() <= 0.1


@pytest.mark.parametrize(
    ("shape", "offset", "size"), [((70, 2100), (30, 1000), (37, 1070)), ((3, 40, 1030), (1, 31, 0), (2, 5, 1030))]
)
def test_a_shard_across_tiles_has_the_values_of_the_whole(shape, offset, size):
    whole = TensorShard.whole(torch.empty(shape))
    part = TensorShard(torch.empty(size), shape, offset)
    for shard in (whole, part):
        initialize({"lm_head.weight": shard}, new_model().config, 7)
    assert torch.equal(part.data, whole.overlap(offset, size)[0])
    assert len(whole.data.unique()) > 0.99 * whole.data.numel()


def test_the_histogram_gives_the_exact_quantile_within_a_bin():
    torch.manual_seed(0)
    tokens = 4001
    experts = 16
    k = 3
    scores = (torch.randn(tokens, experts) + torch.linspace(-1, 1, experts)).sigmoid()
    bias = 0.05 * torch.randn(experts)
    loads = []
    for _ in range(6):
        best = (scores + bias).topk(k + 1).values
        stats = RouterStats(experts, scores.device, histogram=True)
        for part in torch.arange(tokens).tensor_split([7, 3000]):
            choose_experts(scores[part], bias, k, stats.load, stats.histogram)
        exact = (best[:, -1:] - scores).kthvalue(tokens * k // experts + 1, 0).values
        width = (bias.max() - bias.min() + 2) / BINS
        bias = balanced_bias(stats.histogram, bias, k)
        assert (bias - (exact - exact.mean())).abs().max() <= width
        assert stats.load.sum() == tokens * k
        loads.append(stats.load.max() / stats.load.float().mean())
    assert loads[0] > 2 and loads[-1] < 1.05


def test_wrong_inputs_are_named():
    model = load_model(GOLDEN / "c")
    expected = golden("c")
    media = {"pixel_values": expected["pixel_values"], "grid_thws": expected["grid_thws"]}
    with pytest.raises(ValueError, match="192, outside the vocabulary"):
        model(torch.tensor([[1, 192]]))
    with pytest.raises(ValueError, match="media id 3 times"):
        model(expected["input_ids_unexpanded"], **media)
    with pytest.raises(ValueError, match="no vision tower"):
        load_model(GOLDEN / "a")(expected["input_ids"], **media)


def test_items_of_one_shape_keep_their_order():
    tower = load_model(GOLDEN / "c").vision
    grids = [(1, 2, 4), (2, 4, 2), (1, 2, 4), (1, 8, 10), (2, 4, 2)]
    items = [torch.randn(t * h * w, 3, 14, 14) for t, h, w in grids]
    alone = torch.cat([tower(item, [grid]) for item, grid in zip(items, grids, strict=True)])
    assert error(tower(torch.cat(items), grids), alone) < 1e-5


def test_the_model_knows_nothing_of_ranks():
    sources = Path(k3train.model.__file__).parent.rglob("*.py")
    assert not [path for path in sources if re.search(r"torch\.distributed|import distributed", path.read_text())]
