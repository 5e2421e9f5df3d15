"""Memory policies change which activations stay on the device, and nothing else."""

import pytest
import torch

from k3train.config.memory import KINDS, MemoryConfig
from k3train.config.parallel_checks import world_size
from k3train.kernels.documents import Documents
from k3train.kernels.reference.fp8 import to_fp8
from k3train.kernels.registry import ops
from k3train.model.injection import ActivationPolicy
from k3train.model.kda import KDA
from k3train.model.layers import FeedForward
from k3train.model.mla import MLA, InnerAttention
from k3train.model.moe import Router
from k3train.parallel.activations.policies import MemoryPolicy, apply_memory_policy
from tests.support.activations import with_memory
from tests.support.layouts import VARIANTS, configured, has_pipeline
from tests.support.numerics import new_model
from tests.support.ranks import new_module, on_ranks

# They have every kind of activation, and one of them begins within an AttnRes block.
THREE_LAYERS = ["model.num_hidden_layers=3", "model.vision.num_hidden_layers=1"]
KEEP = "dispatch=keep"
SUBLAYERS = "kda=recompute mla=recompute feed_forward=recompute experts=recompute vision=recompute"
EXACT = [
    "",
    "activations=recompute",
    "activations=offload dispatch=offload",
    f"{SUBLAYERS} elementwise=recompute activations=offload",
    "elementwise=recompute",
]
# The stated errors. A layer that is recomputed from rounded inputs carries their error through all of itself.
ROUNDED = {"activations=fp8_offload elementwise=recompute": 0.1, "activations=fp8 residuals=recompute": 0.2}


def observe(config, policies):
    train_module = new_module(with_memory(config, policies))
    train_module.start()
    loss = train_module.forward_backward()["loss"]
    counted = {name: (r.stats.load, r.stats.histogram) for name, r in train_module.model.modules(Router)}
    peaks = {
        name: m.peak_scores for name, m in train_module.model.modules(torch.nn.Module) if hasattr(m, "peak_scores")
    }
    train_module.close()
    return {"loss": loss, "counted": counted, "peaks": peaks}, train_module.model.gradients()


def compare(config, exact, rounded):
    expected, gradients = observe(config, KEEP)
    errors = []
    for policies in [*exact, *rounded]:
        seen, ours = observe(config, policies)
        torch.testing.assert_close(seen, expected, rtol=0, atol=0, msg=lambda text, p=policies: f"{p}: {text}")
        assert ours.keys() == gradients.keys()
        if policies in exact:
            assert [name for name in ours if not ours[name].equal(gradients[name])] == [], policies
        else:
            differences = torch.cat([(ours[name] - gradients[name]).flatten() for name in ours])
            errors.append(float(differences.norm() / torch.cat([g.flatten() for g in gradients.values()]).norm()))
    return errors


def check(config, exact, rounded):
    for errors in on_ranks(world_size(config), compare, config, exact, rounded):
        assert all(0 < error < limit for error, limit in zip(errors, rounded.values(), strict=True)), errors


class DoubledKDA(KDA):
    def forward(self, x, documents):
        return 2 * super().forward(x, documents)


def run_both_passes(layer, memory):
    policy = MemoryPolicy(memory)
    apply_memory_policy(layer, policy)
    documents = Documents.from_cu_seqlens(None, 1, 8, torch.device("cpu"))
    policy.run_stage(layer, torch.randn(1, 8, 64, requires_grad=True), documents).sum().backward()


@pytest.mark.parametrize(("policy", "passes"), [("keep", 1), ("recompute", 2)])
def test_a_subclass_of_kda_gets_the_policy_of_kda(policy, passes):
    model = new_model("model.num_hidden_layers=2")
    layer = DoubledKDA(model.config)
    layer.load_state_dict(model.layers["0"].self_attn.state_dict())
    calls = []
    layer.core.register_forward_hook(lambda *_: calls.append(None))
    run_both_passes(layer, MemoryConfig(kda=policy))
    assert len(calls) == passes


class SavesQueries(InnerAttention):
    def __call__(self, q, *_):
        return q.sin()[..., : self.head_widths[1]]


def test_queries_are_recomputed_exactly_although_the_rest_is_in_fp8():
    model = new_model()
    layer = next(module for module in model.modules() if isinstance(module, MLA))
    layer.attend = SavesQueries(model.config)
    queries = []
    layer.q_b_proj.register_forward_hook(lambda _, __, q: queries.append(q.detach().clone()))
    run_both_passes(layer, MemoryConfig(activations="fp8", elementwise="recompute"))
    first, again = queries
    assert again.equal(first)


@pytest.mark.parametrize("elementwise", ["recompute", "keep", "fp8_offload"])
@pytest.mark.parametrize("policy", ["fp8", "fp8_offload"])
def test_situ_glu_that_compresses_its_inputs_gives_the_same_gradients(policy, elementwise, monkeypatch):
    layer = FeedForward(new_model("model.num_hidden_layers=2").config, 256)
    for weight in layer.parameters():
        torch.nn.init.normal_(weight, std=0.2)
    x = torch.randn(1, 8, 64)
    compressed_sizes = []
    monkeypatch.setattr(ops, "to_fp8", lambda flat: compressed_sizes.append(len(flat)) or to_fp8(flat))

    def run():
        compressed_sizes.clear()
        memory = MemoryPolicy(MemoryConfig(activations=policy, elementwise=elementwise))
        apply_memory_policy(layer, memory)
        gradients = torch.autograd.grad(memory.run_stage(layer, x).square().sum(), list(layer.parameters()))
        return gradients, compressed_sizes.count(8 * 256)

    fused, fused_passes = run()
    monkeypatch.setattr(MemoryPolicy, "situ_glu", ActivationPolicy.situ_glu)
    separate, separate_passes = run()
    torch.testing.assert_close(fused, separate, rtol=0, atol=0)
    assert fused_passes == separate_passes - 2


def test_a_policy_patches_neither_methods_nor_operators():
    layer = new_model("model.num_hidden_layers=2").layers["0"].self_attn
    operators = dict(vars(ops))
    unchanged = []
    layer.core.register_forward_pre_hook(lambda *_: unchanged.append(vars(ops) == operators))
    run_both_passes(layer, MemoryConfig(activations="fp8", elementwise="recompute"))
    assert unchanged == [True]
    assert [module for module in layer.modules() if "forward" in vars(module)] == []


def test_each_kind_alone(mixed_data):
    config = configured(mixed_data, "", "train.global_batch=2", "train.micro_batch=2", *THREE_LAYERS)
    exact = [f"{KEEP} {kind}={policy}" for kind in KINDS for policy in ("recompute", "offload")]
    check(config, exact, {f"{KEEP} {kind}=fp8": 0.1 for kind in KINDS})


@pytest.mark.parametrize(
    ("layout", "dtype"),
    [
        ("tp=2 ep=2 balanced_experts=true sharding=zero3", "bfloat16"),
        pytest.param("cp=2 ep=2 context_attention=latent", "float32", marks=pytest.mark.slow),
        pytest.param("pp=2 virtual_stages=2 schedule=zero_bubble", "float32", marks=pytest.mark.slow),
        *(
            pytest.param(layout, dtype, marks=pytest.mark.slow)
            for layout in ["", "cp=2 tp=2", "dp=2 ep=2 sharding=zero3", *VARIANTS]
            for dtype in ("float32", "bfloat16")
        ),
    ],
)
def test_under_a_layout(layout, dtype, mixed_data):
    batch = "train.global_batch=2" if "dp" not in layout else "train.global_batch=4"
    sizes = [] if has_pipeline(layout) else THREE_LAYERS
    check(configured(mixed_data, layout, f"train.dtype={dtype}", batch, *sizes), EXACT, ROUNDED)


@pytest.mark.slow
@pytest.mark.parametrize("qat", [False, True])
def test_experts_that_are_wide_enough_to_compress_their_own_activations(qat, mixed_data):
    settings = ["model.moe_intermediate_size=128", f"train.qat={qat}", "train.global_batch=2", *THREE_LAYERS]
    config = configured(mixed_data, "tp=2 ep=2 balanced_experts=true", *settings)
    check(config, [], {"activations=fp8": 0.1, "activations=fp8_offload elementwise=recompute": 0.1})
