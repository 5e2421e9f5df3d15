"""The Triton KDA kernels against the token-by-token recurrence in float64."""

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

from k3train.kernels.documents import Documents
from k3train.kernels.launch_settings import ALTERNATIVES, launch_of
from k3train.kernels.triton.kda import _Plan, chunked_kda, gated_kda, spans
from tests.support.compiling import assert_fit
from tests.support.kernel_checks import strided
from tests.support.numerics import error, recurrent_kda

BOUND = -5.0


def gated_inputs(rows, length, heads, width, values, bias=-3.0):
    torch.manual_seed(0)
    shape = rows, length, heads
    return {
        "q": torch.randn(*shape, width),
        "k": torch.randn(*shape, width),
        "v": torch.randn(*shape, values),
        "forget": torch.randn(*shape, width),
        "write": torch.randn(*shape),
        "dt_bias": torch.randn(heads, width) + bias,
        "A_log": torch.randn(heads) * 0.2,
        "initial_state": torch.randn(rows, heads, width, values),
    }


def plain_inputs(length, width, log_decay):
    x = gated_inputs(1, length, 1, width, width)
    return {
        "q": x["q"],
        "k": F.normalize(x["k"], dim=-1),
        "v": x["v"],
        "log_decay": torch.full_like(x["q"], log_decay),
        "beta": (x["write"] / 2 + 0.5).clamp(0, 1),
        "initial_state": x["initial_state"],
    }


def starts_at(length, *rows):
    """Returns the mask [B, T] of document starts, from a set of positions for each row."""
    return torch.tensor([[t in row for t in range(length)] for row in rows])


def documents_of(starts, device):
    """Returns the boundaries for `starts`. A row that does not begin with a start continues an earlier document."""
    positions = torch.arange(starts.shape[1])
    return Documents(positions - torch.where(starts, positions, -3).cummax(1).values, device)


def reference(starts, q, k, v, initial_state=None, **gates):
    if "forget" in gates:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
        q = q / q.shape[-1] ** 0.5
        log_decay = BOUND * (gates["A_log"].exp()[:, None] * (gates["forget"] + gates["dt_bias"])).sigmoid()
        gates = {"log_decay": log_decay, "beta": gates["write"].sigmoid()}
    return recurrent_kda(q, k, v, **gates, starts=starts, state=initial_state)


def kernels(starts, **inputs):
    documents = None if starts is None else documents_of(starts, inputs["q"].device)
    if "forget" in inputs:
        return gated_kda(**inputs, lower_bound=BOUND, documents=documents)
    return chunked_kda(**inputs, documents=documents)


def results(function, inputs, starts, where, gradient_scale=1.0):
    """Returns both results and every gradient, by name. `where` is a device or a dtype.

    The inputs and the incoming gradients are strided.
    """
    leaves = {name: strided(x.to(where)).requires_grad_() for name, x in inputs.items()}
    outputs = function(starts, **leaves)
    torch.manual_seed(1)
    incoming = [strided((torch.randn(y.shape) * gradient_scale).bfloat16().to(y)) for y in outputs]
    gradients = torch.autograd.grad(outputs, list(leaves.values()), incoming)
    return {name: x.cpu() for name, x in zip(["output", "state", *leaves], outputs + gradients, strict=True)}


def assert_matches(inputs, starts, device, tolerance=1e-4, gradient_scale=1.0):
    actual = results(kernels, inputs, starts, device, gradient_scale)
    expected = results(reference, inputs, starts, torch.float64, gradient_scale)
    errors = {name: error(actual[name], x) for name, x in expected.items()}
    assert {name: value for name, value in errors.items() if not value < tolerance} == {}
    return actual


@pytest.mark.parametrize(
    ("sizes", "starts"),
    [
        ((2, 131, 2, 16, 16), [{0, 1, 2, 16, 47, 63, 64, 130}, {70}]),
        ((1, 37, 1, 40, 40), None),
        ((1, 1, 3, 8, 8), None),
        ((1, 64, 1, 12, 5), [{63}]),
    ],
    ids=["packed", "several blocks of channels", "one token", "one chunk"],
)
def test_gated_kda_matches_the_recurrence(device, sizes, starts):
    assert_matches(gated_inputs(*sizes, bias=-5.0), starts and starts_at(sizes[1], *starts), device)


@pytest.mark.parametrize("bias", [-12.0, 0.0, 8.0])
def test_gates_from_open_to_shut_without_an_entering_state(device, bias):
    inputs = gated_inputs(1, 81, 1, 16, 16, bias)
    del inputs["initial_state"]
    inputs["q"][:, 5] *= 1e-2
    inputs["k"][:, 7] *= 1e-2
    assert_matches(inputs, starts_at(81, {0, 75}), device)


@pytest.mark.parametrize(("log_decay", "gradient_scale"), [(BOUND, 1e-12), (BOUND, 1e8), (0.0, 1.0)])
def test_chunked_kda_at_the_strongest_and_weakest_decay(device, log_decay, gradient_scale):
    assert_matches(plain_inputs(97, 16, log_decay), starts_at(97, {90}), device, gradient_scale=gradient_scale)


def test_a_key_that_repeats(device):
    inputs = plain_inputs(64, 16, -1e-3)
    inputs["k"] = F.normalize(inputs["k"][:, :1] + 0.05 * inputs["k"], dim=-1)
    inputs["beta"].fill_(0.99)
    assert_matches(inputs, None, device)


@pytest.mark.parametrize("bias", [-5.0, 4.0])
def test_bfloat16(device, bias):
    inputs = gated_inputs(1, 100, 1, 32, 32, bias)
    inputs |= {name: inputs[name].bfloat16() for name in ("q", "k", "v", "forget", "write")}
    actual = assert_matches(inputs, starts_at(100, {85}), device, tolerance=4e-2)
    assert (actual["output"].dtype, actual["state"].dtype) == (torch.bfloat16, torch.float32)


def test_with_few_heads_two_programs_share_each(device):
    inputs = gated_inputs(1, 70, 1, 16, 128)
    inputs |= {name: inputs[name].bfloat16() for name in ("q", "k", "v", "forget", "write")}
    assert_matches(inputs, starts_at(70, {30}), device, tolerance=4e-2)
    shapes = [torch.empty(1, 1, heads, 128, dtype=torch.bfloat16) for heads in (48, 96)]
    assert [_Plan(x, x, x, None, BOUND, x.dtype, {}).scan_grid for x in shapes] == [(48, 2), (96, 1)]


def test_rows_that_are_cut_at_documents_give_the_same_bits(device, monkeypatch):
    inputs = gated_inputs(2, 260, 1, 16, 16, bias=-8.0)
    starts = starts_at(260, {64, 170, 180}, {0, 127})
    whole = results(kernels, inputs, starts, device)
    monkeypatch.setattr(spans, "_FEWEST_CHUNKS", 1)
    table, longest = spans.spans_of(documents_of(starts, device))
    assert (table.tolist(), longest) == ([[1, 1, 5], [0, 2, 5], [0, 0, 2], [0, 1, 3], [1, 0, 2]], 4)
    cut = results(kernels, inputs, starts, device)
    assert [name for name in whole if not cut[name].equal(whole[name])] == []


def test_with_slow_decay_a_document_leaves_the_others_exactly_unchanged(device):
    inputs = gated_inputs(1, 140, 1, 16, 16, bias=-8.0)
    starts = starts_at(140, {21, 90})
    before = results(kernels, inputs, starts, device)
    by_token = ["q", "k", "v", "forget", "write"]
    for name in by_token:
        inputs[name][:, 21:90] += 3
    after = results(kernels, inputs, starts, device)
    others = [*range(21), *range(90, 140)]
    assert [name for name in ["output", *by_token] if not after[name][:, others].equal(before[name][:, others])] == []
    assert after["state"].equal(before["state"]) and after["initial_state"].equal(before["initial_state"])
    assert not after["output"].equal(before["output"])


def test_the_summary_of_a_segment_gives_its_last_state_from_any_other(device):
    inputs = gated_inputs(1, 70, 1, 16, 16, bias=-6.0)
    padded = inputs | {"v": F.pad(inputs["v"], (0, 16)), "initial_state": F.pad(torch.eye(16), (16, 0))[None, None]}
    from_zero, transition = assert_matches(padded, starts_at(70, set()), device)["state"].split(16, -1)
    _, expected = reference(None, **inputs)
    assert error(from_zero + transition @ inputs["initial_state"], expected) < 1e-4


def test_no_tokens_pass_the_state_through(device):
    inputs = gated_inputs(1, 0, 2, 8, 8)
    actual = results(kernels, inputs, None, device)
    assert actual["output"].shape == (1, 0, 2, 8) and actual["state"].equal(inputs["initial_state"])
    assert actual["initial_state"].all() and not actual["A_log"].any()


@pytest.mark.compiles
@pytest.mark.parametrize("case", ["gated", "few heads", "packed", "summary", "plain", *ALTERNATIVES["kda"]])
def test_compiles_at_the_real_sizes(case):
    def leaf(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)

    def call():
        heads = 48 if case == "few heads" else 96
        shape = 1, 2**20, heads
        q, k, forget = (leaf(*shape, 128) for _ in range(3))
        v = leaf(*shape, 256 if case == "summary" else 128)
        write = leaf(*shape)
        state = leaf(1, 96, 128, 256, dtype=torch.float32) if case == "summary" else None
        documents = Documents(
            torch.arange(shape[1])[None] % (3000 if case == "packed" else 2**20), torch.device("meta")
        )
        if case == "plain":
            outputs = chunked_kda(q, k, v, leaf(*shape, 128, dtype=torch.float32), write, None)
        else:
            gate = leaf(heads, 128, dtype=torch.float32), leaf(heads, dtype=torch.float32), BOUND
            launch = launch_of("kda", [case] if case in ALTERNATIVES["kda"] else [])
            outputs = gated_kda(q, k, v, forget, write, *gate, documents, state, launch=launch)
        torch.autograd.backward(outputs, [torch.empty_like(y) for y in outputs])

    assert_fit(call)
