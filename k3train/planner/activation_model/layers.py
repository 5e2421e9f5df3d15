"""A stage: the embedding and the vision tower, layers with their experts, and the head."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from k3train.config.flops import IMAGE_GRID, pictures
from k3train.planner.activation_model.mixers import Mixers
from k3train.planner.activation_model.passes import Passes, play, play_forward
from k3train.planner.activation_model.sizes import MicroBatchSizes
from k3train.planner.activation_model.tape import Value
from k3train.planner.activation_model.weights import LayerUnits, Unit, Units


def sources_before(layer: int, block_size: int) -> int:
    """The finished blocks and the running sum."""
    return -(-layer // block_size) + 1


def trace_stage(sizes: MicroBatchSizes, units: Units, layers: range, *, deferring: bool) -> Passes:
    stage = _Stage(sizes, units)
    return play(stage.tape, stage.run(layers), deferring=deferring)


def trace_inference(sizes: MicroBatchSizes, units: Units) -> Passes:
    stage = _Stage(sizes, units)
    stage.run(range(sizes.model.num_hidden_layers))
    return play_forward(stage.tape)


def trace_layer(sizes: MicroBatchSizes, units: Units, index: int) -> Passes:
    """With as many sources as a layer has in the middle of the model."""
    stage = _Stage(sizes, units)
    m = sizes.model
    count = sources_before(max(1, m.num_hidden_layers // 2), m.attn_res_block_size)
    sources = [stage.tape.given(sizes.own * m.hidden_size) for _ in range(count)]
    output = stage.layer(sources, units.layers[index], mla=index in m.mla_layers, opens=False)
    return play(stage.tape, [output], deferring=False)


class _Stage(Mixers):
    def run(self, layers: range) -> list[Value]:
        m = self.model
        mla = self.model.mla_layers
        last = layers.stop == m.num_hidden_layers
        with self.tape.unit(self.units.mtp if last and m.num_nextn_predict_layers else None):
            count = sources_before(layers.start, m.attn_res_block_size) if layers.start else 0
            sources = [self.tape.given(self.sizes.own * m.hidden_size) for _ in range(count)] or [self._embed()]
            for index in layers:
                opens = index % m.attn_res_block_size == 0
                running = self.layer(sources, self.units.layers[index], mla=index in mla, opens=opens)
                sources = [*(sources if opens else sources[:-1]), running]
            return [self._loss(sources)] if last else sources

    def layer(self, outer: Sequence[Value], units: LayerUnits, *, mla: bool, opens: bool) -> Value:
        m = self.model
        mixer = self.mla_sublayer if mla else functools.partial(self.kda_sublayer, units.core)

        def call() -> Value:
            x = self.mix_and_norm(sources) if len(sources) > 1 else self.rms_norm(sources[0], m.hidden_size)
            running = self.cut_sublayer("mla" if mla else "kda", mixer, x)
            running = running if opens else self.add(sources[-1], running)
            x = self.mix_and_norm([*(sources if opens else sources[:-1]), running])
            return self.add(
                running,
                self._mixture(x, units.experts) if units.experts else self._feed_forward(x, m.intermediate_size),
            )

        with self.tape.unit(units.own):
            sources = [self.tape.view(x) for x in outer]  # FSDP's hook collects their gradients afresh.
            return self.tape.sublayer("residuals", call, *sources)

    def _feed_forward(self, x: Value, width: int) -> Value:
        d = self.model.hidden_size
        inner = width // self.sizes.tp

        def call(x: Value) -> Value:
            gate, up = (self.linear(name, x, d, inner) for name in ("gate_proj", "up_proj"))
            return self.linear("down_proj", self.situ_glu(gate, up), inner, d)

        return self.cut_sublayer("feed_forward", call, x)

    def _mixture(self, x: Value, unit: Unit) -> Value:
        m = self.model
        sizes = self.sizes
        d = m.hidden_size
        width = m.routed_expert_hidden_size
        tokens = sizes.own
        experts = m.num_experts
        pairs = tokens * m.num_experts_per_token
        wide = (x.count + experts * d) * sizes.widened
        scores = self.op(
            [x], tokens * experts, 4, saves=[x], saves_output=True, weights=experts * d, scratch=wide, back=wide
        )
        choosing = 0 if self.triton else 24 * scores.count
        weights = self.op([scores], pairs, 4, notes=4 * (pairs + tokens), indices=8 * pairs, scratch=choosing)
        arriving = pairs * (sizes.conditions.imbalance if sizes.ep > 1 and not sizes.balanced else 1)
        latent = self.rounded(self.linear("routed_expert_down_proj", x, d, width))

        def exchange(rows: Value, count: float, extra: float = 0) -> Value:
            sent = min(count, rows.count) * rows.storage.width * (1 - 1 / sizes.ep)
            return self.op([rows], count, rows.storage.width, sent=("ep", sent + extra, sent))

        def dispatch() -> Value:
            rows = self.move(latent, pairs * width)
            return self.move(exchange(rows, arriving * width), arriving * width) if sizes.ep > 1 else rows

        shared = self._feed_forward(x, m.num_shared_experts * m.moe_intermediate_size)
        rows = self.tape.derived(sizes.memory.dispatch, dispatch, latent)
        weights = self.move(weights, pairs, indices=16 * pairs)
        if sizes.ep > 1:
            weights = self.move(exchange(weights, arriving, 8 * experts * (sizes.ep - 1)), arriving, 16 * arriving)
        with self.tape.unit(unit):
            outputs = self._experts(rows, weights)
        self.tape.hold(rows)
        if sizes.ep > 1:
            outputs = exchange(self.move(outputs, outputs.count), pairs * width)
        routed = self.linear("routed_expert_up_proj", self.rms_norm(self.move(outputs, latent.count), width), width, d)
        return self.add(shared, routed)

    def _experts(self, rows: Value, weights: Value) -> Value:
        m = self.model
        sizes = self.sizes
        width = m.routed_expert_hidden_size
        inner = m.moe_intermediate_size
        here = m.num_experts // sizes.ep

        def call() -> Value:
            gate, up = (self.linear(name, rows, width, inner, roundable=False, experts=here) for name in ("w1", "w3"))
            hidden = self.rounded(self.situ_glu(gate, up, weights))
            return self.linear("w2", hidden, inner, width, roundable=False, experts=here)

        if not sizes.balanced:
            return self.tape.sublayer("experts", call, rows, weights)
        borrowed = here if sizes.conditions.borrowed is None else min(here, sizes.conditions.borrowed)
        matrix = width * inner * sizes.width

        def borrow() -> Value:
            """The gradient that comes home is spread over a whole stack of zeros."""
            size = borrowed * matrix
            return self.op([], size / sizes.width, scratch=size, back=size + here * matrix, sent=("loans", size, size))

        copies = [self.tape.derived("recompute", borrow) for _ in range(3)]
        outputs = self.tape.sublayer("experts", call, rows, weights)
        return self.op([outputs, *copies], outputs.count, saves=copies)

    def _embed(self) -> Value:
        sizes = self.sizes
        d = self.model.hidden_size
        with self.tape.unit(self.units.embedding, last_to_reduce=True):
            x = self.op([], sizes.seen * d, indices=8 * sizes.seen, weights=self.model.vocab_size // sizes.tp * d)
            x = self.sum_and_split(self.copy(x) if sizes.tp > 1 else x)
        if self.model.vision is None:
            return x
        holders = sizes.tp * sizes.cp
        items = pictures(sizes.length, sizes.conditions.media_share) * sizes.rows
        with self.tape.unit(self.units.vision, last_to_reduce=True), self.tape.saving(sizes.memory.stored("vision")):
            features = self._tower(max(4, -(-items // holders) * IMAGE_GRID[1] * IMAGE_GRID[2]))
        sent = features.size * (1 - 1 / holders) * bool(items)
        return self.op([x, features], x.count, scratch=2 * features.size, sent=("sequence", sent, sent))

    def _tower(self, patches: int) -> Value:
        v = self.model.vision
        d = self.model.hidden_size
        assert v is not None
        width = v.hidden_size
        inner = v.qkv_hidden_size

        def block(x: Value) -> Value:
            joint = self.linear("wqkv", self.rms_norm(x, width), width, 3 * inner)
            q, k, value = (self.tape.view(joint, patches * inner) for _ in range(3))
            q, k = (self.op([y], y.count, scratch=y.count * (4 + 2 * self.sizes.widened)) for y in (q, k))
            notes = 4 * patches * v.num_attention_heads
            flops = 4 * q.count * min(patches, IMAGE_GRID[1] * IMAGE_GRID[2])
            attended = self.op([q, k, value], q.count, saves=[q, k, value], saves_output=True, notes=notes, flops=flops)
            x = self.add(x, self.linear("wo", self.copy(attended), inner, width))
            hidden = self.linear("fc0", self.rms_norm(x, width), width, v.intermediate_size)
            hidden = self.op([hidden], hidden.count, saves=[hidden])
            return self.add(x, self.linear("fc1", hidden, v.intermediate_size, width))

        pixels = 3 * 14 * 14
        table = v.pos_emb_height * v.pos_emb_width
        notes = patches * (pixels * self.sizes.width + 4 * inner / v.num_attention_heads)
        x = self.op([], patches * width, notes=notes, weights=(pixels + table) * width, scratch=8 * patches * pixels)
        for _ in range(v.num_hidden_layers):
            x = self.tape.sublayer("vision", functools.partial(block, x), x)
        merged = self.linear("merge_proj", self.copy(self.rms_norm(x, width)), 4 * width, 4 * width)
        merged = self.op([merged], merged.count, saves=[merged])
        return self.copy(self.rms_norm(self.linear("text_proj", merged, 4 * width, d), d))

    def _read_out(self, sources: Sequence[Value], unit: Unit) -> tuple[Value, Value]:
        with self.tape.unit(unit):
            feature = self.mix([self.tape.view(x) for x in sources])
            return feature, self.rms_norm(feature, self.model.hidden_size)

    def _loss(self, sources: Sequence[Value]) -> Value:
        sizes = self.sizes
        d = self.model.hidden_size
        feature, hidden = self._read_out(sources, self.units.readout)
        if self.model.num_nextn_predict_layers:
            # A token's successor is on another rank only at the end of a run of tokens.
            ends = sizes.tp * sizes.cp - 1 if sizes.tp % 2 == 0 or sizes.cp == 1 else (sizes.tp + 1) * sizes.cp - 2
            sent = ends / (sizes.tp * sizes.cp) * sizes.rows * d * sizes.width
            following = self.op([sources[0]], feature.count, scratch=2 * feature.size, sent=("sequence", sent, sent))
            joined = self.op([self.rms_norm(feature, d), self.rms_norm(following, d)], 2 * feature.count)
            x = self.linear("input_proj", joined, 2 * d, d)
            further = self._read_out(
                [x, self.layer([x], self.units.mtp_layer, mla=True, opens=True)], self.units.mtp_readout
            )[1]
            hidden = self.op([hidden, further], 2 * hidden.count)
        with self.tape.unit(self.units.head):
            objective = self.loss(self.gather(hidden))
        self.tape.hold(feature, hidden)
        return objective
