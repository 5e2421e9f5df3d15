"""FP8 matmuls, as a CPU emulates them."""

import pytest
import torch

from k3train import load_config
from k3train.config import float8
from k3train.config.parallel_checks import world_size
from k3train.errors import InputError
from k3train.launch.validate import check_run
from k3train.model.injection import Matmuls
from k3train.parallel.matmuls import TrainingMatmuls, precision_of
from tests.support.layouts import TWO_LAYERS, configured
from tests.support.ranks import assemble, new_module, on_ranks, snapshot

FP8 = ["train.dtype=bfloat16", "train.fp8_matmuls=true"]


def distance(actual, expected):
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def both_passes(matmuls, shape, rows=40):
    """Returns the output, the input's gradient and the weight's. The rows differ by more than FP8's range."""
    torch.manual_seed(0)
    magnitudes = torch.logspace(-4, 4, rows)[:, None]
    x = (torch.randn(rows, shape[-1]) * magnitudes).bfloat16().requires_grad_()
    weight = torch.nn.Parameter(torch.randn(shape).bfloat16())
    counts = torch.tensor([rows // 4, 0, rows - rows // 4])
    (y,) = matmuls.grouped(x, [weight], counts) if len(shape) == 3 else matmuls.linear(x, [weight])
    y.backward((torch.randn(y.shape) / magnitudes).bfloat16())
    return y.detach() / magnitudes, x.grad * magnitudes, weight.grad


def in_fp8(hidden_size=64):
    config = load_config("tiny", [*FP8, f"model.hidden_size={hidden_size}"])
    return TrainingMatmuls(1, precision=precision_of(config, torch.device("cpu")))


@pytest.mark.parametrize("shape", [(48, 64), (3, 48, 64)], ids=["dense", "grouped"])
def test_the_output_and_the_inputs_gradient_are_rounded_and_the_weights_is_not(shape):
    y, d_x, d_weight = map(distance, both_passes(in_fp8(), shape), both_passes(TrainingMatmuls(1), shape))
    # Rounding to E4M3 has a relative error of 2.7% in the mean square, and there are two operands.
    assert 0.03 < y < 0.045 and 0.03 < d_x < 0.045 and d_weight == 0


@pytest.mark.parametrize(("shape", "hidden_size"), [((40, 64), 64), ((48, 24), 64), ((16, 512), 512), ((512, 16), 512)])
def test_narrow_and_odd_weights_stay_in_bfloat16(shape, hidden_size):
    torch.testing.assert_close(both_passes(in_fp8(hidden_size), shape), both_passes(Matmuls(), shape))


def test_experts_without_rows_get_a_gradient_of_zero():
    y, d_x, d_weight = both_passes(in_fp8(), (3, 48, 64), rows=0)
    assert (y.shape, d_x.shape) == ((0, 48), (0, 64)) and not d_weight.any()


@pytest.mark.parametrize(("version", "found"), [(None, "it is not installed"), ("0.17.0", "0.17.0 is installed")])
def test_it_is_refused_before_the_queue_without_its_torchao(version, found, monkeypatch, tmp_path):
    config = load_config("tiny", [*FP8, f"run.dir={tmp_path / 'run'}"])
    check_run(config)
    monkeypatch.setattr(float8, "installed_version", lambda _: version)
    with pytest.raises(InputError, match=rf"needs torchao 0.18, but {found}.*k3train\[fp8\]"):
        check_run(config)


def test_it_is_refused_in_float32():
    with pytest.raises(InputError, match=r"needs train\.dtype=bfloat16"):
        load_config("tiny", ["train.dtype=float32", "train.fp8_matmuls=true"])


def losses(config):
    module = new_module(config)
    module.start()
    found = [module.train_step()["loss"] for _ in range(config.train.steps)]
    module.close()
    return torch.tensor(found)


def test_the_loss_follows_that_in_bfloat16():
    settings = ["model.num_hidden_layers=2", "train.dtype=bfloat16", "train.steps=30", "optim.lr=0.01"]
    settings += ["data.seq_len=32", "train.global_batch=4", "train.micro_batch=4"]
    plain, rounded = (on_ranks(1, losses, load_config("tiny", [*settings, *more]))[0] for more in ([], FP8))
    assert plain[-1] < plain[0] - 2
    assert 0 < (rounded / plain - 1).abs().mean() < 0.01


def gradients(config):
    module = new_module(config)
    module.start()
    module.forward_backward()
    return snapshot(module.model.weights, module.model.gradients())


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["dp=2 ep=2 balanced_experts=true sharding=zero3", "pp=2 schedule=zero_bubble"])
def test_a_layout_and_a_recomputation_round_the_same_operands(layout, text_data):
    def whole_gradient(layout, *more):
        config = configured(text_data, layout, *TWO_LAYERS, "train.micro_batch=1", *more)
        tensors = assemble(on_ranks(world_size(config), gradients, config))
        return torch.cat([tensors[name].flatten() for name in sorted(tensors)])

    expected = whole_gradient("", *FP8)
    assert distance(whole_gradient("", "train.dtype=bfloat16"), expected) > 0.05
    assert distance(whole_gradient(layout, *FP8, "memory.activations=recompute"), expected) < 0.005
