"""Models what each operator of `kernels` saves and the scratch memory it needs, on the PyTorch and Triton backends."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from k3train.planner.activation_model.sizes import MicroBatchSizes
from k3train.planner.activation_model.tape import Cost, Sent, Tape, Value
from k3train.planner.activation_model.weights import Units

# The chunk and block lengths of KDA's backends, and the chunk sizes of the loss, as in `kernels`.
_TORCH_CHUNK = 16
_TORCH_BLOCK = 256
_TRITON_CHUNK = 64
_LOSS_LOGITS = 1 << 26
_LOSS_ROWS = 4096
_NARROW_RATIO = 16  # As in `parallel/matmuls.py`: narrower weights than the model's width over this get no FP8 matmuls.


class SymbolicOperators:
    """Records the operators on a tape. Each method stands for the operator of its name.

    Counts are in values, and `scratch`, `backward_scratch` and `extra_saved` in bytes; see `Tape.op`. The constants
    count the temporary tensors of the real code, mostly at 4 bytes a value.
    """

    def __init__(self, sizes: MicroBatchSizes, units: Units) -> None:
        self.sizes = sizes
        self.model = sizes.model
        self.units = units
        self.tape = Tape(sizes.memory, sizes.itemsize, only_matmuls_train=bool(units.lora))
        self.triton = sizes.conditions.triton
        self.op = self.tape.op
        self.in_decoder_layer = False

    def linear(self, name: str, x: Value, in_features: int, out_features: int, *, fp8_allowed: bool = True) -> Value:
        """Records a linear layer with the weight `name`."""
        return self.projections(x, in_features, {name: out_features}, fp8_allowed=fp8_allowed)[0]

    def project(self, x: Value, in_features: int, **out_features: int) -> list[Value]:
        """Records the matmuls of `x` with several weights, which are given by name."""
        return self.projections(x, in_features, out_features)

    def projections(
        self,
        x: Value,
        in_features: int,
        out_features: Mapping[str, int],
        *,
        fp8_allowed: bool = True,
        experts: int = 0,
        replicas: Mapping[str, Value] | None = None,
    ) -> list[Value]:
        """Does `project`, with the weights' adapters if they have any, as in `model/lora.py`.

        With `experts` the matmuls are grouped over so many weights, or over their `replicas`.
        """

        def multiply(x: Value, in_features: int, widths: Mapping[str, int], *, is_seen: bool = False) -> list[Value]:
            """Only for what `is_seen` outside the adapters may a memory policy use FP8."""
            siblings = list(widths)[:-1] if self.triton or not experts else []
            if is_seen and fp8_allowed:
                self.tape.allow_fp8(x)
            return [
                self._matmul(name, x, in_features, width, experts, (replicas or {}).get(name), sibling=name in siblings)
                for name, width in widths.items()
            ]

        rank = self.units.lora.rank or 0 if self.units.lora else 0
        adapted = [name for name in out_features if name in self.tape.current_unit.adapted]
        narrow = multiply(x, in_features, {f"{name}_lora_A": rank for name in adapted}, is_seen=True)
        terms = {
            name: multiply(self.copy(low), rank, {f"{name}_lora_B": out_features[name]})[0]
            for name, low in zip(adapted, narrow, strict=True)
        }
        plain = dict(zip(out_features, multiply(x, in_features, out_features, is_seen=True), strict=True))
        outputs = [self.add(y, terms[name]) if name in terms else y for name, y in plain.items()]
        if terms:
            self.tape.hold(*plain.values())
        if fp8_allowed:
            self.tape.allow_fp8(*outputs)
        return outputs

    def _matmul(
        self,
        name: str,
        x: Value,
        in_features: int,
        out_features: int,
        experts: int,
        replica: Value | None,
        *,
        sibling: bool,
    ) -> Value:
        """Records a matmul with the weight `name`, or a grouped one over `experts` such weights or their `replica`.

        A `sibling` is followed by another matmul of `x`, and adds to that one's gradient of it. A frozen weight saves
        no input, and a packed one is unpacked in each pass.
        """
        sizes = self.sizes
        trains = self.tape.trains(name)
        flops = 2 * x.count * out_features
        is_wide = min(in_features, out_features) >= self.model.hidden_size // _NARROW_RATIO
        float8 = sizes.fp8_matmuls and self.in_decoder_layer and is_wide
        weights = max(experts, 1) * in_features * out_features
        adds_in_kernel = self.triton if experts else sizes.conditions.gpu
        replicas = [replica] if replica else []
        # The PyTorch backend looks each byte up by a 32-bit index.
        is_packed = experts and self.tape.current_unit.packed and not trains
        unpacked = weights * (sizes.itemsize + (0 if self.triton else 2)) if is_packed else 0
        return self.op(
            [x, *replicas],
            x.count / in_features * out_features,
            saves=[x, *replicas] if trains else replicas,
            weights=weights if trains and not replica else 0,
            is_matmul=True,
            adds_gradient=sibling and not float8,
            term_width=0 if adds_in_kernel else None,
            scratch=x.count + weights if float8 else unpacked,
            backward_scratch=x.count / in_features * out_features + weights if float8 else unpacked,
            cost=Cost("grouped_matmul" if experts else "matmul", flops, flops, float8=float8),
        )

    def add(self, a: Value, b: Value) -> Value:
        return self.op([a, b], a.count, passes_gradient=True)

    def copy(self, x: Value, count: float | None = None, itemsize: int = 0) -> Value:
        """Records a copy of `x`, perhaps with another number of values or another precision."""
        return self.op([x], count or x.count, itemsize or x.storage.itemsize)

    def cast(self, x: Value, itemsize: int) -> Value:
        return x if x.storage.itemsize == itemsize else self.copy(x, itemsize=itemsize)

    def _normalise(self, x: Value, size: int) -> Value:
        """Records the normalization of each `size` values, without a weight."""
        upcast = x.count * 4 if x.storage.itemsize < 4 else 0
        return self.op(
            [x],
            x.count,
            x.storage.itemsize,
            saves=[x],
            extra_saved=4 * x.count / size,
            scratch=2 * upcast,
            backward_scratch=4 * x.count + upcast / 2,
        )

    def rms_norm(self, x: Value, size: int) -> Value:
        def call() -> list[Value]:
            if self.triton:
                return [self.op([x], x.count, x.storage.itemsize, saves=[x], weights=size)]
            y = self._normalise(x, size)
            if self.units.lora:  # Only the gain's gradient needs `y`.
                return [self.op([y], y.count)]
            return [self.op([y], y.count, saves=[y], weights=size, backward_scratch=y.size)]

        return self.tape.elementwise(call, x)[0]

    def attn_res(self, residuals: Sequence[Value]) -> Value:
        """Records an AttnRes mix: a weighted sum of the residual blocks."""
        count = residuals[0].count
        d = self.model.hidden_size
        extra_saved = 4 * count / d * (2 * len(residuals) + (3 if self.triton else 0))
        scratch = 0 if self.triton else count * 2 * self.sizes.upcast_bytes
        backward_scratch = 0 if self.triton else count * (4 + 2 * self.sizes.upcast_bytes)
        return self.op(
            residuals,
            count,
            saves=residuals,
            extra_saved=extra_saved,
            weights=3 * d,
            scratch=scratch,
            backward_scratch=backward_scratch,
        )

    def attn_res_and_norm(self, residuals: Sequence[Value]) -> Value:
        """Records the AttnRes mix and the norm before a sublayer, which are one operator."""
        return self.tape.elementwise(lambda: [self.attn_res(residuals)], *residuals)[0]

    def convolution(self, x: Value, channels: int) -> Value:
        upcast = 0 if self.triton else x.count * self.sizes.upcast_bytes
        backward_scratch = 0 if self.triton else 8 * x.count + 2 * upcast
        weights = channels * self.model.short_conv_kernel_size
        return self.tape.elementwise(
            lambda: [
                self.op([x], x.count, saves=[x], weights=weights, scratch=2 * upcast, backward_scratch=backward_scratch)
            ],
            x,
        )[0]

    def gated_norm(self, x: Value, gate: Value) -> Value:
        upcast = 0 if self.triton else x.count * self.sizes.upcast_bytes
        scratch = 0 if self.triton else 4 * x.count + 2 * upcast
        backward_scratch = 0 if self.triton else 12 * x.count + 2 * upcast
        return self.tape.elementwise(
            lambda: [self.op([x, gate], x.count, saves=[x, gate], scratch=scratch, backward_scratch=backward_scratch)],
            x,
            gate,
        )[0]

    def situ_glu(self, width: int, gate: Value, up: Value, *weights: Value) -> Value:
        upcast = gate.count * self.sizes.upcast_bytes
        inputs = [gate, up, *weights]
        scratch = 0 if self.triton else 8 * gate.count + 2 * upcast
        backward_scratch = 0 if self.triton else 12 * gate.count + 2 * upcast
        if self.tape.compresses(width):
            restored = 0 if self.triton else gate.size + up.size
            return self.tape.compressing([gate, up], weights, scratch, backward_scratch, restored)
        return self.tape.elementwise(
            lambda: [self.op(inputs, gate.count, saves=inputs, scratch=scratch, backward_scratch=backward_scratch)],
            *inputs,
        )[0]

    def to_mxfp8(self, x: Value) -> Value:
        """Records the rounding to MXFP8 of quantization-aware training."""
        if not self.sizes.qat:
            return x
        scratch = 0 if self.triton else 8 * x.count
        return self.tape.elementwise(lambda: [self.op([x], x.count, passes_gradient=True, scratch=scratch)], x)[0]

    def kda(self, q: Value, k: Value, v: Value, forget: Value, write: Value, sequences: int, heads: int) -> Value:
        """Records Kimi Delta Attention. Under context parallelism, the values are wider than the keys.

        `forget` is the input of the decay gate, and `write` that of the write strength β.
        """
        size = self.model.kda_head_dim
        itemsize = self.sizes.itemsize
        head_tokens = q.count / size  # Tokens times heads.
        values = size * v.count / q.count  # The width of a head's values.
        length = head_tokens / heads / sequences
        if self.triton:
            inputs = [q, k, v, forget, write]
            chunk = _TRITON_CHUNK
            head_tokens = -(-length // chunk) * chunk * sequences * heads
            terms = head_tokens * (itemsize * (3 * size + 2 * chunk) + 4 * size / chunk + 12)
            states = head_tokens * itemsize * values * (2 * size / chunk + 1)
            pairs = head_tokens * itemsize * 2 * chunk
            # The backward pass makes the terms again and reads them twice, and writes and reads the states.
            cost = Cost("kda", traffic=2 * terms, backward_traffic=3 * (terms + q.size) + 2 * states + pairs + v.size)
            backward_scratch = states + max(terms - 3 * q.size, pairs)
            return self.op(inputs, v.count, saves=inputs, scratch=terms, backward_scratch=backward_scratch, cost=cost)
        q, k = (self._normalise(self.cast(x, 4), size) for x in (q, k))
        shifted = self.op([self.cast(forget, 4)], q.count, 4, passes_gradient=True)
        scaled = self.op([shifted], q.count, 4, saves=[shifted], backward_scratch=shifted.size)
        decay = self.copy(self.op([scaled], q.count, 4, saves_output=True))
        beta = self.op([write], write.count, 4, saves_output=True)
        inputs = [q, k, decay, beta]
        if length % _TORCH_CHUNK:
            padded = -(-length // _TORCH_CHUNK) * _TORCH_CHUNK
            head_tokens = head_tokens / length * padded
            length = padded
            inputs = [self.copy(x, head_tokens * x.count / write.count) for x in inputs]
        block = 4 * sequences * heads * min(length, _TORCH_BLOCK)
        state = 4 * sequences * heads * size * values
        output = self.op(
            [*inputs, self.cast(v, 4)],
            v.count,
            4,
            saves=inputs,
            extra_saved=4 * head_tokens * (3 * _TORCH_CHUNK + values) + state * -(-length // _TORCH_BLOCK),
            scratch=block * (4 * size + 3 * values) * (2 if length > _TORCH_BLOCK else 1) + 2 * state,
            backward_scratch=block * (9 * size + 3 * values + 2 * _TORCH_CHUNK) + 4 * state,
            cost=Cost("float32", 6 * head_tokens * size * values, 18 * head_tokens * size * values),
        )
        return self.cast(output, itemsize)

    def tile_side(self, batch: float) -> int:
        """Returns the side of the PyTorch backend's tiles of scores, for `batch` heads times sequences."""
        scores = 1 << 27 if self.sizes.conditions.gpu else 1 << 19
        return max(16, int((scores / batch) ** 0.5) // 16 * 16)

    def attention_cost(self, pairs: float, key_width: int, value_width: int) -> Cost:
        """Returns the cost of attention over `pairs` of a query and a key, summed over the heads."""
        again = 4 * key_width + 3 * value_width if self.triton else 3 * key_width + 2 * value_width
        return Cost("attention", 2 * pairs * (key_width + value_width), 2 * pairs * again)

    def attention(self, q: Value, k: Value, v: Value) -> Value:
        """Records MLA's causal attention over whole sequences."""
        model = self.model
        size = model.qk_nope_head_dim + model.qk_rope_head_dim
        head_tokens = q.count / size
        pairs = head_tokens * self.sizes.length / 2
        cost = self.attention_cost(pairs, size, model.v_head_dim if self.triton else size)
        if self.triton:
            return self.op(
                [q, k, v], v.count, saves=[q, k, v], saves_output=True, extra_saved=4 * head_tokens, cost=cost
            )
        common = head_tokens * max(size, model.v_head_dim)  # Queries, keys and values are padded to one width.
        count = v.count
        batch = head_tokens / self.sizes.length
        side = min(self.tile_side(batch), self.sizes.length)
        tiles = side * side * (1 + batch * (2 if side < self.sizes.length else 1))
        # QK-Clip finds the largest score in a pass of its own.
        self.tape.hold(q, k, scratch=2 * q.size + tiles * self.sizes.itemsize if self.sizes.qk_clip else 0)
        inputs = [self.copy(x, common) if x.count < common else x for x in (q, k, v)]
        output = self.op(inputs, common, saves=inputs, saves_output=True, extra_saved=4 * head_tokens, cost=cost)
        return self.copy(output, count) if count < common else output

    def permute(self, x: Value, count: float, saved_indices: float = 0) -> Value:
        """Records `permute` or `combine`, which give `count` values.

        Summing the results for a token takes a gathered copy of them, unless a kernel does it.
        """
        # On a CPU in float32, the PyTorch backend needs no such copy either.
        fused = self.triton or not (self.sizes.conditions.gpu or self.sizes.upcast_bytes)
        copy = 0 if fused else max(count, x.count) * x.storage.itemsize
        scratch = copy if count < x.count else 0
        backward_scratch = copy if count > x.count else 0
        return self.op(
            [x],
            count,
            x.storage.itemsize,
            saved_indices=saved_indices,
            scratch=scratch,
            backward_scratch=backward_scratch,
        )

    def spread(self, x: Value, count: float, width: int, *, saves_map: bool = True) -> Value:
        """Records `spread` or `collect` of rows of `width` values, which give `count` values."""
        rows, copies = sorted((x.count / width, count / width))
        # A CPU sums in float32.
        wide = 0 if self.triton or self.sizes.conditions.gpu or x.storage.itemsize == 4 else 4 * (x.count + count)
        return self.op(
            [x],
            count,
            x.storage.itemsize,
            saved_indices=4 * (2 * copies + rows) if saves_map else 0,
            scratch=wide if count < x.count else 0,
            backward_scratch=wide if count > x.count else 0,
        )

    def loss(self, hidden: Value) -> Value:
        """Records the LM head with its loss. It computes both gradients in the forward pass, a chunk of logits at a
        time.
        """
        sizes = self.sizes
        d = self.model.hidden_size
        vocabulary = self.model.vocab_size // sizes.tp
        tokens = hidden.count / d
        rows = min(tokens, _LOSS_ROWS if self.triton else max(1, _LOSS_LOGITS // vocabulary))
        logits = rows * vocabulary * (sizes.itemsize + (0 if self.triton else sizes.upcast_bytes))
        head = vocabulary * d
        self.op([], 0, cost=Cost(traffic=3 * tokens * vocabulary * sizes.itemsize))  # The softmax and its gradient.
        gradient = head if self.tape.trains("lm_head") else 0
        if sizes.conditions.gpu and sizes.upcast_bytes:  # The logits are freed before the head's gradient is rounded.
            logits = max(0, logits - gradient * sizes.itemsize)
        return self.op(
            [hidden],
            1,
            extra_saved=hidden.size + gradient * sizes.itemsize,
            weights=gradient,
            scratch=logits + gradient * sizes.upcast_bytes + rows * d * sizes.itemsize,
            cost=Cost("matmul", tokens * (4 * head + 2 * gradient)),
            sent=Sent("tp", 8 * tokens * (sizes.tp - 1), 0),
        )
