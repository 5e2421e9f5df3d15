"""The symbolic KDA and MLA sublayers, under tensor and context parallelism.

"Symbolic" means that each method records only sizes on a `Tape`: what the real code allocates, saves and sends. KDA is
Kimi Delta Attention, and MLA is multi-head latent attention. Context parallelism uses a zigzag split, in which each
rank has two of a sequence's 2 * cp *segments*.
"""

from __future__ import annotations

from collections.abc import Sequence

from k3train.config.context_methods import latent_block
from k3train.planner.activation_model.operators import SymbolicOperators
from k3train.planner.activation_model.tape import Cost, Sent, Value
from k3train.planner.activation_model.weights import Unit


class SymbolicAttention(SymbolicOperators):
    """Adds the attention sublayers, and the collectives of tensor parallelism, to the symbolic operators."""

    def all_gather(self, x: Value, *, hidden: bool = False) -> Value:
        """Gathers the tokens of all tensor-parallel ranks. Other work runs meanwhile if it is `hidden`."""
        tp = self.sizes.tp
        if tp == 1:
            return x
        memory = self.sizes.memory
        again = memory.policy("elementwise") != "keep" or memory.policy("feed_forward") == "recompute"
        sent = Sent("tp", x.size * (tp - 1), x.size * (tp - 1), hidden)
        return self.tape.derived("recompute" if again else "keep", lambda: self.op([x], x.count * tp, sent=sent), x)

    def reduce_scatter(self, x: Value, gathered: Sequence[Value] = (), *, hidden: bool = False) -> Value:
        """Sums over the tensor-parallel ranks, and leaves each its share of the tokens.

        Its backward pass repeats the gathers of the module's inputs, which are `gathered`.
        """
        tp = self.sizes.tp
        if tp == 1:
            return x
        sent = x.size / tp * (tp - 1)
        return self.op([x], x.count / tp, saves=self.tape.dropped(gathered), sent=Sent("tp", sent, sent, hidden))

    def kda_sublayer(self, core: Unit | None, own: Value) -> Value:
        """Records a KDA sublayer. `core` is the FSDP unit of its small float32 weights, if they have one."""
        sizes = self.sizes
        d = self.model.hidden_size
        size = self.model.kda_head_dim
        heads = self.model.kda_num_heads // sizes.tp
        channels = heads * size
        x = self.all_gather(own)
        *projected, narrow, write, gate = self.project(
            x, d, q_proj=channels, k_proj=channels, v_proj=channels, f_a_proj=size, b_proj=heads, g_proj=channels
        )
        (forget,) = self.tape.elementwise(lambda: [self.linear("f_b_proj", narrow, size, channels)], narrow)
        with self.tape.unit(core):
            if sizes.cp == 1:
                output = self._scan(projected, forget, write, heads)
            elif sizes.kda_by_heads:
                output = self._scan_by_heads(projected, forget, write, heads)
            else:
                output = self._scan_segments(projected, forget, write, heads)
            output = self.gated_norm(output, gate)
        y = self.reduce_scatter(self.linear("o_proj", output, channels, d), [x])
        self.tape.hold(x, *projected, forget, gate)
        return y

    def _scan(self, projected: Sequence[Value], forget: Value, write: Value, heads: int) -> Value:
        q, k, v = (self.convolution(x, heads * self.model.kda_head_dim) for x in projected)
        return self.kda(q, k, v, forget, write, self.sizes.sequences, heads)

    def _scan_by_heads(self, projected: Sequence[Value], forget: Value, write: Value, heads: int) -> Value:
        """Records KDA between two all-to-alls, which give each context-parallel rank whole sequences of some heads."""
        inputs = [*projected, forget, write]
        *projected, forget, write = self.tape.split(self._all_to_all(*inputs), [x.count for x in inputs])
        return self._all_to_all(self._scan(projected, forget, write, heads // self.sizes.cp))

    def _scan_segments(self, projected: Sequence[Value], forget: Value, write: Value, heads: int) -> Value:
        """Records KDA under context parallelism, for long segments.

        Each segment is scanned from a zero state. The ranks then exchange summaries of their segments, and add the
        effect of the state that really enters each. The scan's values are twice as wide, so that it also gives the
        outputs' response to that state. A summary is two float32 matrices for each head: a last state and a transition.
        """
        sizes = self.sizes
        size = self.model.kda_head_dim
        segments = 2 * sizes.sequences
        halo = min(self.model.short_conv_kernel_size - 1, sizes.length // (2 * sizes.cp))
        halos = 3 * segments * halo * heads * size * sizes.itemsize * (sizes.cp - 1)
        q, k, v = (self.convolution(x, heads * size) for x in projected)
        wide = self.kda(q, k, self.copy(v, 2 * v.count), forget, write, segments, heads)
        states = 4 * segments * heads * size * size  # In bytes.
        sent = halos + 3 * states * (1 - 1 / sizes.cp)
        output = self.op(
            [wide],
            v.count,
            saves=[wide],
            extra_saved=3 * states,
            scratch=4 * states,
            backward_scratch=8 * states,
            cost=Cost(traffic=2 * v.size, backward_traffic=v.size),
            sent=Sent("cp", sent, sent),
        )
        self.tape.hold(q, k, v)
        return output

    def mla_sublayer(self, own: Value) -> Value:
        """Records an MLA sublayer: projections, attention, the output gate and the output projection."""
        model = self.model
        sizes = self.sizes
        d = self.model.hidden_size
        heads = model.num_attention_heads // sizes.tp
        query_width = heads * (model.qk_nope_head_dim + model.qk_rope_head_dim)
        x = self.all_gather(own, hidden=True)
        narrow, joint = self.project(
            own, d, q_a_proj=model.q_lora_rank, kv_a_proj_with_mqa=model.kv_lora_rank + model.qk_rope_head_dim
        )
        narrow = self.all_gather(self.copy(self.rms_norm(narrow, model.q_lora_rank)), hidden=True)
        normalised = self.rms_norm(self.tape.view(joint, sizes.local_tokens * model.kv_lora_rank), model.kv_lora_rank)
        latent = self.all_gather(self.op([normalised, joint], joint.count), hidden=True)
        gate = self.linear("g_proj", x, d, heads * model.v_head_dim)
        (q,) = self.tape.elementwise(
            lambda: [self.linear("q_b_proj", narrow, model.q_lora_rank, query_width, fp8_allowed=False)],
            narrow,
            fp8_allowed=False,
        )
        if sizes.cp > 1 and not sizes.ulysses:
            attended = self._attend_by_blocks(q, latent, heads)
        else:
            k, v = self.tape.elementwise(lambda: self._expand(latent, heads), latent, fp8_allowed=False)
            if sizes.ulysses:
                attended = self._all_to_all(self.attention(*map(self._all_to_all, (q, k, v))))
            else:
                attended = self.attention(q, k, v)

        def apply_gate() -> list[Value]:
            sigmoid = self.op([gate], gate.count, saves_output=True)
            return [self.op([attended, sigmoid], gate.count, saves=[attended, sigmoid])]

        (gated,) = self.tape.elementwise(apply_gate, attended, gate, fp8_allowed=False)
        y = self.reduce_scatter(self.linear("o_proj", gated, heads * model.v_head_dim, d), [x, narrow, latent])
        self.tape.hold(q, gate, attended)
        return y

    def _expand(self, latent: Value, heads: int) -> list[Value]:
        """Records the projection of the latents to each head's keys and values."""
        model = self.model
        tokens = self.sizes.gathered_tokens
        outer = heads * (model.qk_nope_head_dim + model.v_head_dim)
        weights = outer * model.kv_lora_rank
        saves = [] if self.units.lora else [latent]
        cost = Cost("matmul", 2 * tokens * weights, (4 if saves else 2) * tokens * weights)
        both = self.op([latent], tokens * outer, saves=saves, weights=weights, cost=cost)
        k = self.copy(both, tokens * heads * (model.qk_nope_head_dim + model.qk_rope_head_dim))
        return [k, self.tape.view(both, tokens * heads * model.v_head_dim)]

    def _all_to_all(self, *parts: Value) -> Value:
        """Records an all-to-all of tokens for heads, with one copy to reorder its input and one for its output."""
        count = sum(x.count for x in parts)
        size = count * self.sizes.itemsize
        sent = size * (1 - 1 / self.sizes.cp)
        cost = Cost(traffic=2 * size, backward_traffic=2 * size)
        return self.op(
            parts, count, scratch=2 * size, backward_scratch=2 * size, cost=cost, sent=Sent("cp", sent, sent)
        )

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
        queries = sizes.length // (2 * sizes.cp)
        block_heads, keys = latent_block(queries, heads) if gpu else (heads, side)
        keys = min(sizes.length, keys)
        block = keys * block_heads * (size + model.v_head_dim)
        segment = queries * block_heads * (size + model.v_head_dim)
        expanded = (block + keys * block_heads * model.qk_nope_head_dim) * sizes.itemsize
        count = sizes.gathered_tokens * heads * model.v_head_dim
        weights = heads * (model.qk_nope_head_dim + model.v_head_dim) * model.kv_lora_rank
        # The PyTorch backend works on float32 copies, in tiles of scores.
        copied = 0 if self.triton else 4 * (block + segment + block_heads * min(side, queries) * min(side, keys))
        # Every key is expanded in both passes, and a query's sums are updated for each block that it sees.
        expanding = 2 * sizes.sequences * sizes.length * weights
        blocks = -(-sizes.length // keys)
        all_expanded = expanded * sizes.sequences * sizes.length / keys * heads / block_heads
        expansions = self.op(
            [all_latents],
            0,
            weights=weights,
            cost=Cost("matmul", expanding, 3 * expanding),
        )
        merges = Cost(
            traffic=2 * all_expanded + 10 * count * (blocks + 1),
            backward_traffic=5 * all_expanded + 5 * q.count * (blocks + 1),
        )
        merged = self.op([expansions], 0, cost=merges)
        return self.op(
            [q, merged],
            count,
            saves=[q, all_latents],
            saves_output=True,
            extra_saved=4 * sizes.gathered_tokens * heads,
            scratch=count * sizes.upcast_bytes + 2 * expanded + copied,
            backward_scratch=q.count * sizes.upcast_bytes
            + all_latents.size
            + expanded
            + (3 * block + segment) * sizes.itemsize
            + 2 * copied,
            cost=self.attention_cost(q.count / size * sizes.length / 2, size, model.v_head_dim),
        )
