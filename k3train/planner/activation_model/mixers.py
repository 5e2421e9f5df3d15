"""KDA and MLA, under tensor and context parallelism."""

from __future__ import annotations

from collections.abc import Callable

from k3train.planner.activation_model.operators import SymbolicOperators
from k3train.planner.activation_model.tape import Value
from k3train.planner.activation_model.weights import Unit

_BLOCK_KEYS = 8192


class Mixers(SymbolicOperators):
    def gather(self, x: Value) -> Value:
        """All of the tensor ranks' tokens. With several rows, putting them in order takes a copy."""
        if (tp := self.sizes.tp) == 1:
            return x
        copy = x.size * tp * (self.sizes.rows > 1)
        sent = x.size * (tp - 1)
        return self.tape.derived(
            self.sizes.memory.policy("elementwise"),
            lambda: self.op([x], x.count * tp, scratch=copy, back=copy, sent=("tp", sent, sent)),
            x,
        )

    def sum_and_split(self, x: Value) -> Value:
        if (tp := self.sizes.tp) == 1:
            return x
        copy = x.size * (self.sizes.rows > 1)
        sent = x.size / tp * (tp - 1)
        return self.op([x], x.count / tp, scratch=copy, back=copy, sent=("tp", sent, sent))

    def cut_sublayer(self, kind: str, call: Callable[[Value], Value], x: Value) -> Value:
        return self.tape.sublayer(kind, lambda: self.sum_and_split(call(self.gather(x))), x)

    def kda_sublayer(self, core: Unit | None, x: Value) -> Value:
        m = self.model
        sizes = self.sizes
        d = self.model.hidden_size
        heads = m.kda_num_heads // sizes.tp
        channels = heads * m.kda_head_dim
        projected = [self.linear(f"{name}_proj", x, d, channels) for name in "qkv"]
        forget = self.linear("f_b_proj", self.linear("f_a_proj", x, d, m.kda_head_dim), m.kda_head_dim, channels)
        write = self.linear("b_proj", x, d, heads)
        gate = self.linear("g_proj", x, d, channels)
        with self.tape.unit(core):
            if sizes.cp == 1:
                q, k, v = (self.convolution(y, channels) for y in projected)
                output = self.kda(q, k, v, forget, write, sizes.rows)
            else:
                q, k, v = (self._convolve_segments(y, channels) for y in projected)
                output = self._scan_segments(q, k, v, forget, write)
            output = self.gated_norm(output, gate)
            self.tape.hold(*projected, q, k, v, forget)
        return self.linear("o_proj", output, channels, d)

    def _convolve_segments(self, x: Value, channels: int) -> Value:
        sizes = self.sizes
        halo = self.model.short_conv_kernel_size - 1
        if not halo:
            return self.convolution(x, channels)
        tail = 2 * sizes.rows * channels
        sent = tail * min(halo, sizes.length // (2 * sizes.cp)) * sizes.width * (sizes.cp - 1)
        extended = self.op([x], x.count + tail * halo, sent=("cp", sent, sent))
        return self.copy(self.convolution(extended, channels), x.count)

    def _scan_segments(self, q: Value, k: Value, v: Value, forget: Value, write: Value) -> Value:
        sizes = self.sizes
        size = self.model.kda_head_dim
        output = self.kda(q, k, self.copy(v, 2 * v.count), forget, write, 2 * sizes.rows)
        states = 2 * sizes.rows * self.model.kda_num_heads // sizes.tp * size * size
        own = 8 * states  # The bytes of this rank's summaries. They are gathered again in the backward pass.
        sent = own * (sizes.cp - 1)
        gathered = own * sizes.cp
        entering = self.op(
            [], states, notes=own, scratch=2.5 * gathered, back=3.5 * gathered, sent=("cp", sent, 2 * sent)
        )
        response = self.copy(output, v.count)
        carried = self.op([response, entering], v.count, saves=[response, entering], flops=2 * v.count * size)
        return self.add(self.tape.view(output, v.count), carried)

    def mla_sublayer(self, x: Value) -> Value:
        m = self.model
        sizes = self.sizes
        d = self.model.hidden_size
        heads = m.num_attention_heads // sizes.tp
        latent_width = m.kv_lora_rank + m.qk_rope_head_dim
        narrow = self.rms_norm(self.linear("q_a_proj", x, d, m.q_lora_rank), m.q_lora_rank)
        q = self.linear(
            "q_b_proj", narrow, m.q_lora_rank, heads * (m.qk_nope_head_dim + m.qk_rope_head_dim), roundable=False
        )
        joint = self.linear("kv_a_proj_with_mqa", x, d, latent_width)
        normalised = self.rms_norm(self.tape.view(joint, sizes.seen * m.kv_lora_rank), m.kv_lora_rank)
        latent = self.op([normalised, joint], joint.count)
        if sizes.cp > 1 and not sizes.ulysses:
            attended = self._attend_by_blocks(q, latent, heads)
        else:
            k, v = self.tape.elementwise(lambda: self._expand(latent, heads), latent, roundable=False)
            if sizes.ulysses:
                attended = self._trade(self.attention(self._trade(q), self._trade(k), self._trade(v)))
            else:
                attended = self.attention(q, k, v)
        gate = self.op([self.linear("g_proj", x, d, heads * m.v_head_dim)], attended.count, saves_output=True)
        gated = self.op([attended, gate], gate.count, saves=[attended, gate])
        self.tape.hold(q)
        return self.linear("o_proj", gated, heads * m.v_head_dim, d)

    def _expand(self, latent: Value, heads: int) -> list[Value]:
        m = self.model
        tokens = self.sizes.seen
        outer = heads * (m.qk_nope_head_dim + m.v_head_dim)
        weights = outer * m.kv_lora_rank
        both = self.op([latent], tokens * outer, saves=[latent], weights=weights, flops=2 * tokens * weights)
        k = self.copy(both, tokens * heads * (m.qk_nope_head_dim + m.qk_rope_head_dim))
        return [k, self.tape.view(both, tokens * heads * m.v_head_dim)]

    def _trade(self, x: Value) -> Value:
        """Ulysses' all-to-all, with a copy into its order and one out of it."""
        sent = x.size * (1 - 1 / self.sizes.cp)
        return self.op([x], x.count, scratch=2 * x.size, back=2 * x.size, sent=("cp", sent, sent))

    def _attend_by_blocks(self, q: Value, latent: Value, heads: int) -> Value:
        m = self.model
        sizes = self.sizes
        sent = latent.size * (sizes.cp - 1)
        copies = (1.5 + (sizes.rows > 1)) * latent.size * sizes.cp
        everything = self.op([latent], latent.count * sizes.cp, scratch=copies, back=copies, sent=("cp", sent, sent))
        gpu = sizes.conditions.gpu
        size = m.qk_nope_head_dim + m.qk_rope_head_dim
        side = self.tile_side(heads)
        keys = min(sizes.length, _BLOCK_KEYS if gpu else side)
        queries = sizes.length // (2 * sizes.cp)
        block = keys * heads * (size + m.v_head_dim)
        segment = queries * heads * (size + m.v_head_dim)
        expanded = (block + keys * heads * m.qk_nope_head_dim) * sizes.width
        count = sizes.seen * heads * m.v_head_dim
        weights = heads * (m.qk_nope_head_dim + m.v_head_dim) * m.kv_lora_rank
        # The PyTorch form works on float32 copies, in tiles of scores.
        copied = 0 if self.triton else 4 * (block + segment + heads * min(side, queries) * min(side, keys))
        return self.op(
            [q, everything],
            count,
            saves=[q, everything],
            saves_output=True,
            notes=4 * sizes.seen * heads,
            weights=weights,
            scratch=count * sizes.widened + 2 * expanded + copied,
            back=q.count * sizes.widened + expanded + (3 * block + segment) * sizes.width + 2 * copied,
            flops=q.count / size * sizes.length * (size + m.v_head_dim) + 1.5 * sizes.rows * sizes.length * weights,
        )
