"""The symbolic KDA and MLA sublayers, under tensor and context parallelism.

"Symbolic" means that each method records only sizes on a `Tape`: what the real code allocates, saves and sends. KDA is
Kimi Delta Attention, and MLA is multi-head latent attention. Context parallelism uses a zigzag split, in which each
rank has two of a sequence's 2 * cp *segments*.
"""

from __future__ import annotations

from collections.abc import Callable

from k3train.planner.activation_model.operators import SymbolicOperators
from k3train.planner.activation_model.tape import Sent, Value
from k3train.planner.activation_model.weights import Unit

_BLOCK_KEYS = 8192  # The keys that latent context parallelism expands at a time, on a GPU.


class SymbolicAttention(SymbolicOperators):
    """Adds the attention sublayers, and the collectives of tensor parallelism, to the symbolic operators."""

    def all_gather(self, x: Value) -> Value:
        """Gathers the tokens of all tensor-parallel ranks. With several sequences, reordering them takes a copy."""
        tp = self.sizes.tp
        if tp == 1:
            return x
        copy = x.size * tp if self.sizes.sequences > 1 else 0
        sent = x.size * (tp - 1)
        return self.tape.derived(
            self.sizes.memory.policy("elementwise"),
            lambda: self.op([x], x.count * tp, scratch=copy, backward_scratch=copy, sent=Sent("tp", sent, sent)),
            x,
        )

    def reduce_scatter(self, x: Value) -> Value:
        """Sums over the tensor-parallel ranks, and leaves each its share of the tokens."""
        tp = self.sizes.tp
        if tp == 1:
            return x
        copy = x.size if self.sizes.sequences > 1 else 0
        sent = x.size / tp * (tp - 1)
        return self.op([x], x.count / tp, scratch=copy, backward_scratch=copy, sent=Sent("tp", sent, sent))

    def tp_sublayer(self, kind: str, call: Callable[[Value], Value], x: Value) -> Value:
        """Records a tensor-parallel sublayer: an all-gather, `call`, and a reduce-scatter."""
        return self.tape.sublayer(kind, lambda: self.reduce_scatter(call(self.all_gather(x))), x)

    def kda_sublayer(self, core: Unit | None, x: Value) -> Value:
        """Records a KDA sublayer. `core` is the FSDP unit of its small float32 weights, if they have one."""
        model = self.model
        sizes = self.sizes
        d = self.model.hidden_size
        heads = model.kda_num_heads // sizes.tp
        channels = heads * model.kda_head_dim
        projected = [self.linear(f"{name}_proj", x, d, channels) for name in "qkv"]
        forget = self.linear(
            "f_b_proj", self.linear("f_a_proj", x, d, model.kda_head_dim), model.kda_head_dim, channels
        )
        write = self.linear("b_proj", x, d, heads)
        gate = self.linear("g_proj", x, d, channels)
        with self.tape.unit(core):
            if sizes.cp == 1:
                q, k, v = (self.convolution(y, channels) for y in projected)
                output = self.kda(q, k, v, forget, write, sizes.sequences)
            else:
                q, k, v = (self._convolve_segments(y, channels) for y in projected)
                output = self._scan_segments(q, k, v, forget, write)
            output = self.gated_norm(output, gate)
            self.tape.hold(*projected, q, k, v, forget)
        return self.linear("o_proj", output, channels, d)

    def _convolve_segments(self, x: Value, channels: int) -> Value:
        """Records the convolution under context parallelism: each segment first gets the tokens just before it."""
        sizes = self.sizes
        # The tokens that a segment needs from the one before it.
        halo = self.model.short_conv_kernel_size - 1
        if not halo:
            return self.convolution(x, channels)
        tail = 2 * sizes.sequences * channels
        sent = tail * min(halo, sizes.length // (2 * sizes.cp)) * sizes.itemsize * (sizes.cp - 1)
        extended = self.op([x], x.count + tail * halo, sent=Sent("cp", sent, sent))
        return self.copy(self.convolution(extended, channels), x.count)

    def _scan_segments(self, q: Value, k: Value, v: Value, forget: Value, write: Value) -> Value:
        """Records KDA under context parallelism.

        Each segment is scanned from a zero state. The ranks then all-gather summaries of their segments, and add the
        effect of the state that really enters each. The scan's values are twice as wide, so that it also gives the
        outputs' response to that state. A summary is two float32 matrices for each head: a last state and a transition.
        """
        sizes = self.sizes
        size = self.model.kda_head_dim
        output = self.kda(q, k, self.copy(v, 2 * v.count), forget, write, 2 * sizes.sequences)
        states = 2 * sizes.sequences * self.model.kda_num_heads // sizes.tp * size * size
        own = 8 * states  # The bytes of this rank's summaries. They are gathered again in the backward pass.
        sent = own * (sizes.cp - 1)
        gathered = own * sizes.cp
        entering = self.op(
            [],
            states,
            extra_saved=own,
            scratch=2.5 * gathered,
            backward_scratch=3.5 * gathered,
            sent=Sent("cp", sent, 2 * sent),
        )
        response = self.copy(output, v.count)
        carried = self.op([response, entering], v.count, saves=[response, entering], flops=2 * v.count * size)
        return self.add(self.tape.view(output, v.count), carried)

    def mla_sublayer(self, x: Value) -> Value:
        """Records an MLA sublayer: projections, attention, the output gate and the output projection."""
        model = self.model
        sizes = self.sizes
        d = self.model.hidden_size
        heads = model.num_attention_heads // sizes.tp
        latent_width = model.kv_lora_rank + model.qk_rope_head_dim
        narrow = self.rms_norm(self.linear("q_a_proj", x, d, model.q_lora_rank), model.q_lora_rank)
        q = self.linear(
            "q_b_proj",
            narrow,
            model.q_lora_rank,
            heads * (model.qk_nope_head_dim + model.qk_rope_head_dim),
            fp8_allowed=False,
        )
        joint = self.linear("kv_a_proj_with_mqa", x, d, latent_width)
        normalised = self.rms_norm(
            self.tape.view(joint, sizes.gathered_tokens * model.kv_lora_rank), model.kv_lora_rank
        )
        latent = self.op([normalised, joint], joint.count)
        if sizes.cp > 1 and not sizes.ulysses:
            attended = self._attend_by_blocks(q, latent, heads)
        else:
            k, v = self.tape.elementwise(lambda: self._expand(latent, heads), latent, fp8_allowed=False)
            if sizes.ulysses:
                attended = self._all_to_all(
                    self.attention(self._all_to_all(q), self._all_to_all(k), self._all_to_all(v))
                )
            else:
                attended = self.attention(q, k, v)
        gate = self.op([self.linear("g_proj", x, d, heads * model.v_head_dim)], attended.count, saves_output=True)
        gated = self.op([attended, gate], gate.count, saves=[attended, gate])
        self.tape.hold(q)
        return self.linear("o_proj", gated, heads * model.v_head_dim, d)

    def _expand(self, latent: Value, heads: int) -> list[Value]:
        """Records the projection of the latents to each head's keys and values."""
        model = self.model
        tokens = self.sizes.gathered_tokens
        outer = heads * (model.qk_nope_head_dim + model.v_head_dim)
        weights = outer * model.kv_lora_rank
        both = self.op([latent], tokens * outer, saves=[latent], weights=weights, flops=2 * tokens * weights)
        k = self.copy(both, tokens * heads * (model.qk_nope_head_dim + model.qk_rope_head_dim))
        return [k, self.tape.view(both, tokens * heads * model.v_head_dim)]

    def _all_to_all(self, x: Value) -> Value:
        """Records Ulysses' all-to-all, with one copy to reorder its input and one for its output."""
        sent = x.size * (1 - 1 / self.sizes.cp)
        return self.op([x], x.count, scratch=2 * x.size, backward_scratch=2 * x.size, sent=Sent("cp", sent, sent))

    def _attend_by_blocks(self, q: Value, latent: Value, heads: int) -> Value:
        """Records latent context parallelism: gathers all ranks' latents, and expands them a block at a time."""
        model = self.model
        sizes = self.sizes
        sent = latent.size * (sizes.cp - 1)
        copies = (2.5 if sizes.sequences > 1 else 1.5) * latent.size * sizes.cp
        all_latents = self.op(
            [latent], latent.count * sizes.cp, scratch=copies, backward_scratch=copies, sent=Sent("cp", sent, sent)
        )
        gpu = sizes.conditions.gpu
        size = model.qk_nope_head_dim + model.qk_rope_head_dim
        side = self.tile_side(heads)
        keys = min(sizes.length, _BLOCK_KEYS if gpu else side)
        queries = sizes.length // (2 * sizes.cp)
        block = keys * heads * (size + model.v_head_dim)
        segment = queries * heads * (size + model.v_head_dim)
        expanded = (block + keys * heads * model.qk_nope_head_dim) * sizes.itemsize
        count = sizes.gathered_tokens * heads * model.v_head_dim
        weights = heads * (model.qk_nope_head_dim + model.v_head_dim) * model.kv_lora_rank
        # The PyTorch backend works on float32 copies, in tiles of scores.
        copied = 0 if self.triton else 4 * (block + segment + heads * min(side, queries) * min(side, keys))
        return self.op(
            [q, all_latents],
            count,
            saves=[q, all_latents],
            saves_output=True,
            extra_saved=4 * sizes.gathered_tokens * heads,
            weights=weights,
            scratch=count * sizes.upcast_bytes + 2 * expanded + copied,
            backward_scratch=q.count * sizes.upcast_bytes
            + expanded
            + (3 * block + segment) * sizes.itemsize
            + 2 * copied,
            flops=q.count / size * sizes.length * (size + model.v_head_dim)
            + 1.5 * sizes.sequences * sizes.length * weights,
        )
