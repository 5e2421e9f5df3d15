"""A slow stand-in for DeepEP 2.1 at dd758ca, with the arguments, layouts and refusals of its `ElasticBuffer`.

It has the plain layout only. As in DeepEP, results are undefined until their event has been waited for, and rows arrive
in any order unless the buffer is deterministic.
"""

import random
from types import SimpleNamespace

import torch
import torch.distributed as dist

topk_idx_t = torch.int64


class EventOverlap:
    def __init__(self, results):
        self._values = [x.clone() for x in results]
        self._results = [x.fill_(torch.nan if x.is_floating_point() else -1) for x in results]

    def current_stream_wait(self, release_handle=False):
        for x, value in zip(self._results, self._values, strict=True):
            x.data.copy_(value)


class ElasticBuffer:
    def __init__(
        self,
        group,
        num_bytes=None,
        num_cpu_bytes=0,
        num_max_tokens_per_rank=0,
        hidden=0,
        num_topk=0,
        use_fp8_dispatch=False,
        deterministic=False,
        allow_hybrid_mode=True,
        allow_multiple_reduction=True,
        prefer_overlap_with_compute=True,
        sl_idx=3,
        num_allocated_qps=0,
        num_cpu_timeout_secs=300,
        num_gpu_timeout_secs=100,
        explicitly_destroy=False,
    ):
        assert num_bytes is None and not use_fp8_dispatch and hidden % 256 == 0 and num_topk <= 32
        assert isinstance(num_cpu_timeout_secs, int) and isinstance(num_gpu_timeout_secs, int)
        self.group = group
        self.rank_idx = group.rank()
        self.num_ranks = group.size()
        self.num_max_tokens_per_rank = num_max_tokens_per_rank
        self.deterministic = deterministic
        self.calls = []
        self._hidden = hidden

    def _from_all(self, *values):
        """Returns, for each of `values`, a list of every rank's."""
        gathered = [None] * self.num_ranks
        dist.all_gather_object(gathered, [x.detach() if torch.is_tensor(x) else x for x in values], self.group)
        return zip(*gathered, strict=True)

    def _check(self, x, topk_weights):
        assert x.dtype == torch.bfloat16 and x.is_contiguous() and x.shape[1] == self._hidden
        if topk_weights is not None:
            assert topk_weights.dtype == torch.float32 and topk_weights.is_contiguous() and len(topk_weights) == len(x)

    def dispatch(
        self,
        x,
        topk_idx=None,
        topk_weights=None,
        cumulative_local_expert_recv_stats=None,
        num_experts=None,
        num_max_tokens_per_rank=None,
        expert_alignment=None,
        num_sms=0,
        num_qps=0,
        previous_event=None,
        previous_event_before_epilogue=None,
        async_with_compute_stream=False,
        allocate_on_comm_stream=False,
        handle=None,
        do_handle_copy=True,
        do_cpu_sync=None,
        do_expand=False,
        do_zero_padding=False,
        use_tma_aligned_col_major_sf=False,
    ):
        self.calls.append("dispatch" if handle is None else "cached dispatch")
        self._check(x, topk_weights)
        assert async_with_compute_stream and not do_expand and do_cpu_sync is None and previous_event is None
        assert len(x) <= self.num_max_tokens_per_rank and (handle is None) != (topk_idx is None)
        if handle is None:
            handle = self._route(topk_idx, num_experts)
        assert len(x) == len(handle.topk_idx)
        rows, weights = self._from_all(x, topk_weights)
        results = [torch.cat(rows)[handle.sources], handle.local_experts.clone()]
        if topk_weights is not None:
            results.append(torch.cat(weights)[handle.sources])
        event = EventOverlap(results)
        return *[*results, None][:3], handle, event

    def _route(self, topk_idx, num_experts):
        assert topk_idx.dtype == topk_idx_t and topk_idx.is_contiguous()
        each, rest = divmod(num_experts, self.num_ranks)
        assert rest == 0 and each <= 256 and num_experts <= 2048 and (topk_idx < num_experts).all()
        assert (topk_idx.sort().values.diff() > 0).all(), "a token chooses an expert once"
        (choices,) = self._from_all(topk_idx)
        local = torch.cat(choices) - self.rank_idx * each
        local[(local < 0) | (local >= each)] = -1
        sources = (local >= 0).any(1).nonzero()[:, 0]
        if not self.deterministic:
            sources = sources[random.SystemRandom().sample(range(len(sources)), len(sources))]
        first = sum(map(len, choices[: self.rank_idx]))
        return SimpleNamespace(topk_idx=topk_idx.clone(), sources=sources, local_experts=local[sources], first=first)

    def combine(
        self,
        x,
        handle,
        topk_weights=None,
        bias=None,
        num_sms=0,
        num_qps=0,
        previous_event=None,
        previous_event_before_epilogue=None,
        async_with_compute_stream=False,
        allocate_on_comm_stream=False,
    ):
        self.calls.append("combine")
        self._check(x, topk_weights)
        assert async_with_compute_stream and bias is None and previous_event is None and len(x) == len(handle.sources)
        # A weight is not summed: it comes from the rank that has its expert.
        weights = None if topk_weights is None else topk_weights.where(handle.local_experts >= 0, 0)
        sources, rows, weights = self._from_all(handle.sources, x, weights)
        tokens = torch.cat(sources) - handle.first
        own = (tokens >= 0) & (tokens < len(handle.topk_idx))

        def summed(parts):
            values = torch.cat(parts)[own]
            sums = torch.zeros(len(handle.topk_idx), values.shape[1]).index_add_(0, tokens[own], values.float())
            return sums.to(values.dtype)

        results = [summed(rows)] if topk_weights is None else [summed(rows), summed(weights)]
        event = EventOverlap(results)
        return *[*results, None][:2], event
