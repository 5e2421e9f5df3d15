"""The symbolic model of one pipeline stage: the embedding and the vision tower, the decoder layers, and the LM head.

"Symbolic" means that each method records only sizes on a `Tape`; see `Tape.op` for the arguments. With attention
residuals (AttnRes), a layer reads several *residuals*: the embeddings, the sum of each finished block of layers, and
the running sum of the current block.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Literal

from k3train.config.flops import IMAGE_GRID, images_per_sequence
from k3train.planner.activation_model.attention import SymbolicAttention
from k3train.planner.activation_model.passes import Passes, play, play_forward
from k3train.planner.activation_model.sizes import MicroBatchSizes
from k3train.planner.activation_model.tape import Cost, Sent, Value
from k3train.planner.activation_model.weights import PACKED_BYTES, LayerUnits, Unit, Units
from k3train.planner.expert_rows import hop_rows

Part = int | Literal["embedding", "head"]  # A layer, all before the layers, or all after them.


def trace_stage(sizes: MicroBatchSizes, units: Units, layers: range, *, zero_bubble: bool) -> Passes:
    """Returns the training passes of one micro-batch through the stage that has `layers`."""
    stage = _SymbolicStage(sizes, units)
    return play(stage.tape, stage.run(layers), zero_bubble=zero_bubble)


def trace_inference(sizes: MicroBatchSizes, units: Units, layers: range) -> Passes:
    """Returns the forward pass of the stage that has these `layers`, with nothing saved."""
    stage = _SymbolicStage(sizes, units)
    stage.run(layers)
    return play_forward(stage.tape)


def trace_part(sizes: MicroBatchSizes, units: Units, part: Part) -> Passes:
    """Returns the training passes of one part of the model.

    A layer has as many residuals as one in the middle of the model.
    """
    stage = _SymbolicStage(sizes, units)
    model = sizes.model
    count = model.residuals_before(max(1, model.num_hidden_layers // 2))
    residuals = [stage.tape.given(sizes.local_tokens * model.hidden_size) for _ in range(count)]
    if part == "embedding":
        outputs = [stage.embed()]
    elif part == "head":
        with stage.tape.unit(units.mtp):
            outputs = [stage.head(residuals)]
    else:
        running = stage.layer(residuals, units.layers[part], mla=part in model.mla_layers, opens_block=False)
        outputs = [*residuals[:-1], running]
    return play(stage.tape, outputs, zero_bubble=False)


class _SymbolicStage(SymbolicAttention):
    """Records a stage's modules on a tape, in the order in which the real ones run."""

    def run(self, layers: range) -> list[Value]:
        """Records the stage, and returns its outputs: the residuals for the next stage, or the loss."""
        model = self.model
        mla = self.model.mla_layers
        last = layers.stop == model.num_hidden_layers
        with self.tape.unit(self.units.mtp if last and model.num_nextn_predict_layers else None):
            if layers.start == 0:
                residuals = [self.embed()]
                if not (last or residuals[0].needs_gradient):  # A pipeline asks for the gradient of frozen embeddings.
                    residuals = [Value(residuals[0].storage, residuals[0].count)]
            else:
                count = model.residuals_before(layers.start)
                residuals = [self.tape.given(self.sizes.local_tokens * model.hidden_size) for _ in range(count)]
            for index in layers:
                opens_block = model.opens_block(index)
                running = self.layer(residuals, self.units.layers[index], mla=index in mla, opens_block=opens_block)
                residuals = [*(residuals if opens_block else residuals[:-1]), running]
            return [self.head(residuals)] if last else residuals

    def layer(self, outer: Sequence[Value], units: LayerUnits, *, mla: bool, opens_block: bool) -> Value:
        """Records a decoder layer, and returns the new running sum.

        `outer` has the residuals that enter it. A layer that `opens_block` starts a new running sum, and leaves the old
        one as a finished AttnRes block.
        """
        model = self.model
        attention = self.mla_sublayer if mla else functools.partial(self.kda_sublayer, units.core)

        def sublayer_input(sources: Sequence[Value]) -> Value:
            if model.attn_res and len(sources) > 1:
                return self.attn_res_and_norm(sources)
            return self.rms_norm(sources[-1], model.hidden_size)  # There is nothing to mix.

        def call() -> Value:
            x = sublayer_input(residuals)
            running = self.tape.sublayer("mla" if mla else "kda", functools.partial(attention, x), x)
            running = running if opens_block and model.attn_res else self.add(residuals[-1], running)
            x = sublayer_input([*(residuals if opens_block else residuals[:-1]), running])
            if units.experts:
                return self.add(running, self._moe(x, units.experts))
            gathered = self.all_gather(x)
            partial = self._feed_forward(gathered, model.intermediate_size)
            return self.add(running, self.reduce_scatter(partial, [gathered]))

        self.in_decoder_layer = True
        with self.tape.unit(units.own):
            residuals = [self.tape.view(x) for x in outer]  # FSDP's hook collects their gradients afresh.
            running = self.tape.sublayer("residuals", call, *residuals)
        self.in_decoder_layer = False
        return running

    def _feed_forward(self, x: Value, width: int) -> Value:
        """Records a gated MLP on the gathered tokens `x`, and returns this rank's term of its output."""
        d = self.model.hidden_size
        inner = width // self.sizes.tp

        def call() -> Value:
            return self.linear(
                "down_proj", self.situ_glu(inner, *self.project(x, d, gate_proj=inner, up_proj=inner)), inner, d
            )

        return self.tape.sublayer("feed_forward", call, x)

    def _route(self, x: Value) -> Value:
        """Records the router, and returns the float32 routing weights: one for each token and chosen expert."""
        model = self.model
        sizes = self.sizes
        tokens = sizes.local_tokens
        pairs = tokens * model.num_experts_per_token
        weights = model.num_experts * model.hidden_size
        scores = tokens * model.num_experts
        upcast = 0 if sizes.conditions.gpu else (x.count + weights) * sizes.upcast_bytes
        return self.op(
            [x],
            pairs,
            4,
            saves=[x],
            extra_saved=4 * (pairs + tokens),
            saved_indices=8 * pairs,
            weights=weights,
            term_width=4,
            scratch=4 * scores + max(upcast, 0 if self.triton else 24 * scores),
            backward_scratch=scores * sizes.itemsize + upcast,
            cost=Cost("matmul", 2 * tokens * weights, (2 if self.units.lora else 4) * tokens * weights),
        )

    def _moe(self, x: Value, unit: Unit) -> Value:
        """Records a mixture-of-experts sublayer: router, shared experts, dispatch, routed experts and combine."""
        model = self.model
        sizes = self.sizes
        d = model.hidden_size
        width = model.routed_expert_hidden_size
        chosen = model.num_experts_per_token
        tokens = sizes.local_tokens
        pairs = tokens * chosen
        hops = hop_rows(model, sizes.ep, sizes.ep_in_node)

        def exchange(rows: Value, peers: int, extra: float = 0) -> Value:
            sent = rows.size * (1 - 1 / peers)
            return self.op([rows], rows.count, rows.storage.itemsize, sent=Sent("ep", sent + extra, sent))

        def dispatch() -> Value:
            rows = latent
            for hop in hops:
                rows = exchange(self.spread(rows, hop.rows * tokens * width, width), hop.peers)
            return self.spread(rows, pairs * width, width) if hops else self.permute(rows, pairs * width)

        gathered = self.all_gather(x, hidden=True)
        weights = self._route(x)
        latent = self.to_mxfp8(self.linear("routed_expert_down_proj", x, d, width))
        partial = self._feed_forward(gathered, model.num_shared_experts * model.moe_intermediate_size)
        # The ranks gather their counts of pairs and rows. A row then travels with its token's weights and slots.
        counts = 4 * (model.num_experts + sizes.ep // sizes.ep_in_node + sizes.ep) * (sizes.ep - 1)
        for hop in hops:
            choices = self.op([weights], hop.rows * tokens * 2 * chosen, 4)
            weights = exchange(choices, hop.peers, counts if hop is hops[0] else 0)
        weights = self.op([weights], pairs, 4, saved_indices=(4 if hops else 16) * pairs)
        rows = self.tape.derived(sizes.memory.dispatch, dispatch, latent)
        with self.tape.unit(unit):
            outputs = self._experts(rows, weights)
        self.tape.hold(rows)
        for hop in reversed(hops):
            outputs = exchange(self.spread(outputs, hop.rows * tokens * width, width, saves_map=False), hop.peers)
        combined = (
            self.spread(outputs, latent.count, width, saves_map=False) if hops else self.permute(outputs, latent.count)
        )
        shared = self.reduce_scatter(partial, [gathered], hidden=True)
        routed = self.linear("routed_expert_up_proj", self.rms_norm(combined, width), width, d)
        return self.add(shared, routed)

    def _experts(self, rows: Value, weights: Value) -> Value:
        """Records the routed experts.

        With ``parallel.balanced_experts`` a rank also *borrows* hot experts: it copies their weights from their owner.
        It needs the most memory if it computes only borrowed ones, and lends all of its own.
        """
        model = self.model
        sizes = self.sizes
        width = model.routed_expert_hidden_size
        inner = model.moe_intermediate_size
        experts = model.num_experts // sizes.ep

        def feed_forward(rows: Value, weights: Value, **replicas: Value) -> Value:
            grouped = functools.partial(self.projections, fp8_allowed=False, experts=experts, replicas=replicas)

            def call() -> Value:
                hidden = self.situ_glu(inner, *grouped(rows, width, {"w1": inner, "w3": inner}), weights)
                return grouped(self.to_mxfp8(hidden), inner, {"w2": width})[0]

            return self.tape.sublayer("experts", call, rows, weights, *replicas.values())

        if not sizes.balanced:
            return feed_forward(rows, weights)
        unit = self.tape.current_unit
        stack_bytes = experts * width * inner * (PACKED_BYTES if unit.packed else sizes.itemsize)
        stacks = dict.fromkeys(("w1", "w2", "w3"), stack_bytes)
        for name in sorted(unit.adapted):
            assert self.units.lora and self.units.lora.rank
            for part, side in zip("AB", (inner, width) if name == "w2" else (width, inner), strict=True):
                stacks[f"{name}_lora_{part}"] = experts * self.units.lora.rank * side * sizes.itemsize

        def borrow(name: str) -> Value:
            size = stacks[name]
            sent = Sent("expert_copies", size, size)
            replica = self.op([], size / sizes.itemsize, scratch=size, backward_scratch=size, sent=sent)
            replica.needs_gradient |= self.tape.trains(name)
            return replica

        replicas = {name: self.tape.derived("recompute", functools.partial(borrow, name)) for name in stacks}
        # The rank's own experts run while all stacks travel, and again while their gradients do.
        in_flight = self.op([], sum(stacks.values()) / sizes.itemsize)
        own = feed_forward(Value(rows.storage, width, needs_gradient=False), self.op([], 1, 4))
        own = self.op([own, in_flight], 0)
        outputs = feed_forward(rows, weights, **replicas)
        self.tape.hold(*replicas.values())
        return self.tape.after(outputs, own)

    def embed(self) -> Value:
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
            cost = Cost("attention", flops, 2.5 * flops)
            attended = self.op(
                [q, k, v], q.count, saves=[q, k, v], saves_output=True, extra_saved=extra_saved, cost=cost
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
            residuals = [self.tape.view(x) for x in residuals]
            if not self.model.attn_res:
                return residuals[-1], self.rms_norm(residuals[-1], self.model.hidden_size)
            feature = self.attn_res(residuals)
            if not self.model.num_nextn_predict_layers:  # Nothing reads the mix, so one operator does both.
                return feature, feature
            return feature, self.rms_norm(feature, self.model.hidden_size)

    def head(self, residuals: Sequence[Value]) -> Value:
        """Records what follows the last layer: the final norm, the MTP layer, and the LM head with its loss."""
        sizes = self.sizes
        d = self.model.hidden_size
        feature, *hidden = self._final_norm(residuals, self.units.readout)
        if self.model.num_nextn_predict_layers:
            # The MTP layer needs each token's successor, which is on another rank only at the end of a rank's span.
            inside_segments = sizes.cp * (sizes.tp - math.gcd(sizes.tp, 2 * sizes.sequences))
            at_turn = math.gcd(sizes.tp, 2 * sizes.sequences) - math.gcd(sizes.tp, sizes.sequences)
            ends = 2 * (sizes.cp - 1) * sizes.sequences + inside_segments + at_turn
            sent = ends / (sizes.tp * sizes.cp) * d * sizes.itemsize
            following = self.op(
                [residuals[0]], feature.count, scratch=2 * feature.size, sent=Sent("sequence", sent, sent)
            )
            joined = self.op([self.rms_norm(feature, d), self.rms_norm(following, d)], 2 * feature.count)
            x = self.linear("input_proj", joined, 2 * d, d)
            running = self.layer([x], self.units.mtp_layer, mla=True, opens_block=True)
            _, mtp_hidden = self._final_norm([x, running], self.units.mtp_readout)
            hidden.append(mtp_hidden)
        with self.tape.unit(self.units.head):
            gathered = [self.all_gather(x) for x in hidden]
            loss = self.loss(self.op(gathered, 2 * gathered[0].count) if len(gathered) > 1 else gathered[0])
        self.tape.hold(feature, *hidden)
        return loss
