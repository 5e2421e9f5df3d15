"""Slow stand-ins for other libraries' kernels, with the arguments, layouts and refusals of the real ones.

They follow nvidia-cudnn-frontend 1.35.1, flash-attn-4 4.0.0b43, FlashAttention 3 at 0251105a and FlashKDA at 1ce47ea.
Each takes only the options that it implements, and only by name.
"""

from itertools import pairwise
from types import SimpleNamespace

import torch

from tests.support.numerics import recurrent_kda

calls = []  # What a library would build a plan for, or do differently, in each call.


def _scores(q, k, query_edges, key_edges, most_queries, most_keys, causal):
    """Returns the masked scores [H, queries, keys]. A causal mask ends at each sequence's last query and key."""
    assert q.dtype == k.dtype == torch.bfloat16 and q.ndim == 3
    for x, edges, most in ((q, query_edges, most_queries), (k, key_edges, most_keys)):
        assert edges.dtype == torch.int32 and edges[0] == 0 and edges[-1] == len(x) and edges.diff().max() <= most
    of_query, of_key = (torch.repeat_interleave(edges.diff()) for edges in (query_edges, key_edges))
    visible = of_query[:, None] == of_key
    if causal:
        last_keys = torch.arange(len(q)) + (key_edges - query_edges)[of_query + 1]
        visible &= torch.arange(len(k)) <= last_keys[:, None]
    scores = torch.einsum("qhd,khd->hqk", q.float(), k.float()) * q.shape[-1] ** -0.5
    return scores.masked_fill(~visible, -torch.inf)


def _attention(q, k, v, *layout):
    """Returns the output [tokens, H, Dv] and the log-sum-exp [H, tokens]."""
    scores = _scores(q, k, *layout)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v.float()).bfloat16(), scores.logsumexp(-1)


def _gradients(q, k, v, out, dout, lse, *layout):
    """FlashAttention's backward pass, which trusts the output and the log-sum-exp that it is given."""
    assert out.dtype == dout.dtype == q.dtype and lse.is_contiguous() and lse.dtype == torch.float32
    weights = (_scores(q, k, *layout) - lse[..., None]).exp()
    q, k, v, out, dout = (x.float().transpose(0, 1) for x in (q, k, v, out, dout))
    d_scores = weights * (dout @ v.mT - (dout * out).sum(-1, keepdim=True)) * q.shape[-1] ** -0.5
    return tuple(x.transpose(0, 1).bfloat16() for x in (d_scores @ k, d_scores.mT @ q, weights.mT @ dout))


def _flash3_backward(
    dout,
    q,
    k,
    v,
    out,
    softmax_lse,
    *,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dq,
    dk,
    dv,
    is_causal=False,
    deterministic=False,
):
    layout = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, is_causal
    for target, gradient in zip((dq, dk, dv), _gradients(q, k, v, out, dout, softmax_lse, *layout), strict=True):
        target.copy_(gradient)


def _flash4_backward(
    q,
    k,
    v,
    out,
    dout,
    lse,
    *,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    causal=False,
    deterministic=False,
):
    return _gradients(q, k, v, out, dout, lse, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal)


def _flash3(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    *,
    causal=False,
    deterministic=False,
    return_attn_probs=False,
):
    calls.append({"deterministic": deterministic})
    results = _attention(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal)
    return results if return_attn_probs else results[0]


def _flash4(
    q,
    k,
    v,
    *,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    causal=False,
    deterministic=False,
    return_lse=False,
):
    calls.append({"deterministic": deterministic})
    output, log_sum_exp = _attention(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal)
    return output, log_sum_exp if return_lse or q.requires_grad else None


def _cudnn_attention(
    query, key, value, *, cu_seqlens_q, cu_seqlens_kv, max_seqlen_q, max_seqlen_kv, is_causal=False, return_lse=False
):
    calls.append({"plan": (len(cu_seqlens_q), max_seqlen_q, max_seqlen_kv)})
    layout = cu_seqlens_q, cu_seqlens_kv, max_seqlen_q, max_seqlen_kv, is_causal
    output, log_sum_exp = _attention(query, key, value, *layout)
    return (output, log_sum_exp.detach().T[..., None].contiguous()) if return_lse else output


def _kda(inputs, A_log, dt_bias, lower_bound, scale, edges, states):
    """`inputs` are q, k, v, g and beta, as [1, tokens, H, ...]. States are [N, H, Dv, D]."""
    q, k, v, g, beta = inputs
    assert all(x.is_contiguous() and x.dtype == torch.bfloat16 for x in inputs) and len(q) == 1
    assert A_log.dtype == dt_bias.dtype == torch.float32 and dt_bias.shape == q.shape[2:]
    assert states is None or (states.is_contiguous() and states.dtype == torch.float32)
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q.double(), k.double()))
    gated = q * scale, k, v, lower_bound * (A_log.exp()[:, None] * (g + dt_bias)).sigmoid(), beta.double().sigmoid()
    entering = [None] * (len(edges) - 1) if states is None else states.mT.split(1)
    parts = zip(pairwise(edges.tolist()), entering, strict=True)
    outputs, lasts = zip(*(recurrent_kda(*(x[:, a:b] for x in gated), state=s) for (a, b), s in parts), strict=True)
    return torch.cat(outputs, 1).bfloat16(), torch.cat(lasts).float().mT.contiguous()


def _cudnn_kda(q, k, v, g, beta, cu_seqlens, *, initial_state, gate_lower_bound, a_log, dt_bias, plan_name, **flags):
    fused = "output_final_state use_qk_l2norm_in_kernel use_beta_sigmoid_in_kernel safe_gate"
    assert flags == dict.fromkeys(fused.split(), True) and q.ndim == 3
    is_hopper = torch.cuda.get_device_capability(q.device) == (9, 0)
    assert plan_name == ("kda_hopper_cuda" if is_hopper else "kda_frost")
    if is_hopper and torch.is_grad_enabled() and q.requires_grad:
        raise NotImplementedError("the backward kernel takes pre-normalized q/k and post-sigmoid beta")
    inputs = [x[None] for x in (q, k, v, g, beta)]
    output, states = _kda(inputs, a_log, dt_bias, gate_lower_bound, q.shape[-1] ** -0.5, cu_seqlens, initial_state)
    return output[0], states


@torch.no_grad()
def _flash_kda(q, k, v, g, beta, scale, out, A_log, dt_bias, lower_bound, initial_state, final_state, cu_seqlens):
    assert cu_seqlens.dtype == torch.int64 and out.is_contiguous() and final_state.is_contiguous()
    output, states = _kda((q, k, v, g, beta), A_log, dt_bias, lower_bound, scale, cu_seqlens, initial_state)
    assert (out.shape, final_state.shape) == (output.shape, states.shape)
    out.copy_(output)
    final_state.copy_(states)


# For `sys.modules`.
MODULES = {
    "flash_attn_interface": SimpleNamespace(flash_attn_varlen_func=_flash3, _flash_attn_backward=_flash3_backward),
    "flash_attn.cute.interface": SimpleNamespace(flash_attn_varlen_func=_flash4, _flash_attn_bwd=_flash4_backward),
    "cudnn": SimpleNamespace(sdpa_torch=_cudnn_attention),
    "cudnn.linear_attention.ops": SimpleNamespace(kimi_delta_attention=_cudnn_kda),
    "flash_kda": SimpleNamespace(fwd=_flash_kda),
}
