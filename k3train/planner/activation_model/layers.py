"""The symbolic model of one pipeline stage: the embedding and the vision tower, the decoder layers, and the LM head.

"Symbolic" means that each method records only sizes on a `Tape`; see `Tape.op` for the arguments. With attention
residuals (AttnRes), a layer reads several *residuals*: the embeddings, the sum of each finished block of layers, and
the running sum of the current block.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from k3train.config.flops import IMAGE_GRID, images_per_sequence
from k3train.planner.activation_model.attention import SymbolicAttention
from k3train.planner.activation_model.passes import Passes, play, play_forward
from k3train.planner.activation_model.sizes import MicroBatchSizes
from k3train.planner.activation_model.tape import Sent, Value
from k3train.planner.activation_model.weights import LayerUnits, Unit, Units


def residuals_before(layer: int, block_size: int) -> int:
    """Returns the number of residual tensors that enter a layer: the finished AttnRes blocks and the running sum."""
    return -(-layer // block_size) + 1


def trace_stage(sizes: MicroBatchSizes, units: Units, layers: range, *, zero_bubble: bool) -> Passes:
    """Returns the training passes of one micro-batch through the stage that has `layers`."""
    stage = _SymbolicStage(sizes, units)
    return play(stage.tape, stage.run(layers), zero_bubble=zero_bubble)


def trace_inference(sizes: MicroBatchSizes, units: Units) -> Passes:
    """Returns the forward pass of the whole model, with nothing saved."""
    stage = _SymbolicStage(sizes, units)
    stage.run(range(sizes.model.num_hidden_layers))
    return play_forward(stage.tape)


def trace_layer(sizes: MicroBatchSizes, units: Units, index: int) -> Passes:
    """Returns the training passes of one layer, with as many residuals as a layer has in the middle of the model."""
    stage = _SymbolicStage(sizes, units)
    model = sizes.model
    count = residuals_before(max(1, model.num_hidden_layers // 2), model.attn_res_block_size)
    residuals = [stage.tape.given(sizes.local_tokens * model.hidden_size) for _ in range(count)]
    output = stage.layer(residuals, units.layers[index], mla=index in model.mla_layers, opens_block=False)
    return play(stage.tape, [output], zero_bubble=False)


class _SymbolicStage(SymbolicAttention):
    """Records a stage's modules on a tape, in the order in which the real ones run."""

    def run(self, layers: range) -> list[Value]:
        """Records the stage, and returns its outputs: the residuals for the next stage, or the loss."""
        model = self.model
        mla = self.model.mla_layers
        last = layers.stop == model.num_hidden_layers
        with self.tape.unit(self.units.mtp if last and model.num_nextn_predict_layers else None):
            if layers.start == 0:
                residuals = [self._embed()]
            else:
                count = residuals_before(layers.start, model.attn_res_block_size)
                residuals = [self.tape.given(self.sizes.local_tokens * model.hidden_size) for _ in range(count)]
            for index in layers:
                opens_block = index % model.attn_res_block_size == 0
                running = self.layer(residuals, self.units.layers[index], mla=index in mla, opens_block=opens_block)
                residuals = [*(residuals if opens_block else residuals[:-1]), running]
            return [self._loss(residuals)] if last else residuals

    def layer(self, outer: Sequence[Value], units: LayerUnits, *, mla: bool, opens_block: bool) -> Value:
        """Records a decoder layer, and returns the new running sum.

        `outer` has the residuals that enter it. A layer that `opens_block` starts a new running sum, and leaves the old
        one as a finished AttnRes block.
        """
        model = self.model
        attention = self.mla_sublayer if mla else functools.partial(self.kda_sublayer, units.core)

        def call() -> Value:
            if len(residuals) > 1:
                x = self.attn_res_and_norm(residuals)
            else:  # There is nothing to mix.
                x = self.rms_norm(residuals[0], model.hidden_size)
            running = self.tp_sublayer("mla" if mla else "kda", attention, x)
            running = running if opens_block else self.add(residuals[-1], running)
            x = self.attn_res_and_norm([*(residuals if opens_block else residuals[:-1]), running])
            return self.add(
                running,
                self._moe(x, units.experts) if units.experts else self._feed_forward(x, model.intermediate_size),
            )

        with self.tape.unit(units.own):
            residuals = [self.tape.view(x) for x in outer]  # FSDP's hook collects their gradients afresh.
            return self.tape.sublayer("residuals", call, *residuals)

    def _feed_forward(self, x: Value, width: int) -> Value:
        d = self.model.hidden_size
        inner = width // self.sizes.tp

        def call(x: Value) -> Value:
            gate, up = (self.linear(name, x, d, inner) for name in ("gate_proj", "up_proj"))
            return self.linear("down_proj", self.situ_glu(gate, up), inner, d)

        return self.tp_sublayer("feed_forward", call, x)

    def _moe(self, x: Value, unit: Unit) -> Value:
        """Records a mixture-of-experts sublayer: router, shared experts, dispatch, routed experts and combine."""
        model = self.model
        sizes = self.sizes
        d = model.hidden_size
        width = model.routed_expert_hidden_size
        tokens = sizes.local_tokens
        experts = model.num_experts
        pairs = tokens * model.num_experts_per_token  # One for each token and expert that it is routed to.
        upcast = (x.count + experts * d) * sizes.upcast_bytes
        # The router's scores, and the routing weights below, are float32: 4 bytes a value.
        scores = self.op(
            [x],
            tokens * experts,
            4,
            saves=[x],
            saves_output=True,
            weights=experts * d,
            scratch=upcast,
            backward_scratch=upcast,
        )
        top_k_scratch = 0 if self.triton else 24 * scores.count
        weights = self.op(
            [scores], pairs, 4, extra_saved=4 * (pairs + tokens), saved_indices=8 * pairs, scratch=top_k_scratch
        )
        # The token-expert pairs that this rank computes, if it is the busiest.
        arriving = pairs * (sizes.conditions.imbalance if sizes.ep > 1 and not sizes.balanced else 1)
        latent = self.to_mxfp8(self.linear("routed_expert_down_proj", x, d, width))

        def all_to_all(rows: Value, count: float, extra: float = 0) -> Value:
            sent = min(count, rows.count) * rows.storage.itemsize * (1 - 1 / sizes.ep)
            return self.op([rows], count, rows.storage.itemsize, sent=Sent("ep", sent + extra, sent))

        def dispatch() -> Value:
            rows = self.permute(latent, pairs * width)
            return self.permute(all_to_all(rows, arriving * width), arriving * width) if sizes.ep > 1 else rows

        shared = self._feed_forward(x, model.num_shared_experts * model.moe_intermediate_size)
        rows = self.tape.derived(sizes.memory.dispatch, dispatch, latent)
        weights = self.permute(weights, pairs, saved_indices=16 * pairs)
        if sizes.ep > 1:
            weights = self.permute(all_to_all(weights, arriving, 8 * experts * (sizes.ep - 1)), arriving, 16 * arriving)
        with self.tape.unit(unit):
            outputs = self._experts(rows, weights)
        self.tape.hold(rows)
        if sizes.ep > 1:
            outputs = all_to_all(self.permute(outputs, outputs.count), pairs * width)
        combined = self.permute(outputs, latent.count)
        routed = self.linear("routed_expert_up_proj", self.rms_norm(combined, width), width, d)
        return self.add(shared, routed)

    def _experts(self, rows: Value, weights: Value) -> Value:
        """Records the routed experts.

        With ``parallel.balanced_experts`` a rank also *borrows* hot experts: it copies their weights from their owner.
        """
        model = self.model
        sizes = self.sizes
        width = model.routed_expert_hidden_size
        inner = model.moe_intermediate_size
        local_experts = model.num_experts // sizes.ep

        def call() -> Value:
            gate, up = (
                self.linear(name, rows, width, inner, fp8_allowed=False, experts=local_experts) for name in ("w1", "w3")
            )
            hidden = self.to_mxfp8(self.situ_glu(gate, up, weights))
            return self.linear("w2", hidden, inner, width, fp8_allowed=False, experts=local_experts)

        if not sizes.balanced:
            return self.tape.sublayer("experts", call, rows, weights)
        borrowed = local_experts if sizes.conditions.borrowed is None else min(local_experts, sizes.conditions.borrowed)
        matrix = width * inner * sizes.itemsize

        def copy_experts() -> Value:
            """Records the copy of one weight. Its gradient is spread over a whole stack of zeros when it returns."""
            size = borrowed * matrix
            return self.op(
                [],
                size / sizes.itemsize,
                scratch=size,
                backward_scratch=size + local_experts * matrix,
                sent=Sent("expert_copies", size, size),
            )

        # One for each of the three weights of an expert.
        copies = [self.tape.derived("recompute", copy_experts) for _ in range(3)]
        outputs = self.tape.sublayer("experts", call, rows, weights)
        return self.op([outputs, *copies], outputs.count, saves=copies)

    def _embed(self) -> Value:
        """Records the token embedding, and the vision tower if there is one."""
        sizes = self.sizes
        d = self.model.hidden_size
        with self.tape.unit(self.units.embedding, last_to_reduce=True):
            x = self.op(
                [],
                sizes.gathered_tokens * d,
                saved_indices=8 * sizes.gathered_tokens,
                weights=self.model.vocab_size // sizes.tp * d,
            )
            x = self.reduce_scatter(self.copy(x) if sizes.tp > 1 else x)
        if self.model.vision is None:
            return x
        sequence_ranks = sizes.tp * sizes.cp
        images = images_per_sequence(sizes.length, sizes.conditions.media_share) * sizes.sequences
        with self.tape.unit(self.units.vision, last_to_reduce=True), self.tape.saving(sizes.memory.stored("vision")):
            # The images are shared among the ranks of a sequence. A rank without any runs 4 patches, one token.
            features = self._tower(max(4, -(-images // sequence_ranks) * IMAGE_GRID[1] * IMAGE_GRID[2]))
        sent = features.size * (1 - 1 / sequence_ranks) if images else 0
        return self.op([x, features], x.count, scratch=2 * features.size, sent=Sent("sequence", sent, sent))

    def _tower(self, patches: int) -> Value:
        """Records the vision tower and its projector, over this rank's patches."""
        vision = self.model.vision
        d = self.model.hidden_size
        assert vision is not None
        width = vision.hidden_size
        inner = vision.qkv_hidden_size

        def block(x: Value) -> Value:
            joint = self.linear("wqkv", self.rms_norm(x, width), width, 3 * inner)
            q, k, v = (self.tape.view(joint, patches * inner) for _ in range(3))
            q, k = (self.op([y], y.count, scratch=y.count * (4 + 2 * self.sizes.upcast_bytes)) for y in (q, k))
            extra_saved = 4 * patches * vision.num_attention_heads
            flops = 4 * q.count * min(patches, IMAGE_GRID[1] * IMAGE_GRID[2])
            attended = self.op(
                [q, k, v], q.count, saves=[q, k, v], saves_output=True, extra_saved=extra_saved, flops=flops
            )
            x = self.add(x, self.linear("wo", self.copy(attended), inner, width))
            hidden = self.linear("fc0", self.rms_norm(x, width), width, vision.intermediate_size)
            hidden = self.op([hidden], hidden.count, saves=[hidden])
            return self.add(x, self.linear("fc1", hidden, vision.intermediate_size, width))

        pixels = 3 * 14 * 14  # The values of one RGB patch.
        table = vision.pos_emb_height * vision.pos_emb_width
        extra_saved = patches * (pixels * self.sizes.itemsize + 4 * inner / vision.num_attention_heads)
        x = self.op(
            [], patches * width, extra_saved=extra_saved, weights=(pixels + table) * width, scratch=8 * patches * pixels
        )
        for _ in range(vision.num_hidden_layers):
            x = self.tape.sublayer("vision", functools.partial(block, x), x)
        merged = self.linear("merge_proj", self.copy(self.rms_norm(x, width)), 4 * width, 4 * width)
        merged = self.op([merged], merged.count, saves=[merged])
        return self.copy(self.rms_norm(self.linear("text_proj", merged, 4 * width, d), d))

    def _final_norm(self, residuals: Sequence[Value], unit: Unit) -> tuple[Value, Value]:
        """Records the last AttnRes mix and the norm after it, and returns the result of each."""
        with self.tape.unit(unit):
            feature = self.attn_res([self.tape.view(x) for x in residuals])
            return feature, self.rms_norm(feature, self.model.hidden_size)

    def _loss(self, residuals: Sequence[Value]) -> Value:
        """Records what follows the last layer: the final norm, the MTP layer, and the LM head with its loss."""
        sizes = self.sizes
        d = self.model.hidden_size
        feature, hidden = self._final_norm(residuals, self.units.readout)
        if self.model.num_nextn_predict_layers:
            # The MTP layer needs each token's successor, which is on another rank only at the end of a rank's span.
            ends = sizes.tp * sizes.cp - 1 if sizes.tp % 2 == 0 or sizes.cp == 1 else (sizes.tp + 1) * sizes.cp - 2
            sent = ends / (sizes.tp * sizes.cp) * sizes.sequences * d * sizes.itemsize
            following = self.op(
                [residuals[0]], feature.count, scratch=2 * feature.size, sent=Sent("sequence", sent, sent)
            )
            joined = self.op([self.rms_norm(feature, d), self.rms_norm(following, d)], 2 * feature.count)
            x = self.linear("input_proj", joined, 2 * d, d)
            running = self.layer([x], self.units.mtp_layer, mla=True, opens_block=True)
            _, mtp_hidden = self._final_norm([x, running], self.units.mtp_readout)
            hidden = self.op([hidden, mtp_hidden], 2 * hidden.count)
        with self.tape.unit(self.units.head):
            loss = self.loss(self.all_gather(hidden))
        self.tape.hold(feature, hidden)
        return loss
