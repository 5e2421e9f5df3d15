"""What each operator of `kernels` saves and needs for a moment, in its PyTorch form and in its Triton form."""

from __future__ import annotations

from collections.abc import Sequence

from k3train.planner.activation_model.sizes import MicroBatchSizes
from k3train.planner.activation_model.tape import Tape, Value
from k3train.planner.activation_model.weights import Units

_TORCH_CHUNK = 16
_TORCH_BLOCK = 256
_TRITON_CHUNK = 64
_LOSS_LOGITS = 1 << 26
_LOSS_ROWS = 4096


class SymbolicOperators:
    def __init__(self, sizes: MicroBatchSizes, units: Units) -> None:
        self.sizes = sizes
        self.model = sizes.model
        self.units = units
        self.tape = Tape(sizes.memory, sizes.width)
        self.triton = sizes.conditions.triton
        self.op = self.tape.op

    def linear(self, name: str, x: Value, inner: int, outer: int, *, roundable: bool = True, experts: int = 0) -> Value:
        """With a frozen weight only the experts' product saves its input."""
        trains = self.tape.trains(name)
        flops = 2 * x.count * outer
        self.tape.allow_rounding(*[x] * roundable)
        saves = [x] * bool(trains or experts)
        weights = max(experts, 1) * inner * outer * trains
        y = self.op([x], x.count / inner * outer, saves=saves, weights=weights, product=True, flops=flops)
        self.tape.allow_rounding(*[y] * roundable)
        return y

    def add(self, a: Value, b: Value) -> Value:
        return self.op([a, b], a.count, passes_gradient=True)

    def copy(self, x: Value, count: float | None = None, width: int = 0) -> Value:
        return self.op([x], count or x.count, width or x.storage.width)

    def cast(self, x: Value, width: int) -> Value:
        return x if x.storage.width == width else self.copy(x, width=width)

    def _normalise(self, x: Value, size: int) -> Value:
        wide = x.count * 4 * (x.storage.width < 4)
        return self.op(
            [x],
            x.count,
            x.storage.width,
            saves=[x],
            notes=4 * x.count / size,
            scratch=2 * wide,
            back=4 * x.count + wide / 2,
        )

    def rms_norm(self, x: Value, size: int) -> Value:
        def call() -> list[Value]:
            y = self._normalise(x, size)
            return [self.op([y], y.count, saves=[y], weights=size, back=y.size)]

        return self.tape.elementwise(call, x)[0]

    def mix(self, sources: Sequence[Value]) -> Value:
        count = sources[0].count
        d = self.model.hidden_size
        fused = self.triton
        notes = 4 * count / d * (2 * len(sources) + 3 * fused)
        scratch, back = (0, 0) if fused else (count * 2 * self.sizes.widened, count * (4 + 2 * self.sizes.widened))
        return self.op(sources, count, saves=sources, notes=notes, weights=3 * d, scratch=scratch, back=back)

    def mix_and_norm(self, sources: Sequence[Value]) -> Value:
        return self.tape.elementwise(lambda: [self.mix(sources)], *sources)[0]

    def convolution(self, x: Value, channels: int) -> Value:
        wide = 0 if self.triton else x.count * self.sizes.widened
        back = 0 if self.triton else 8 * x.count + 2 * wide
        weights = channels * self.model.short_conv_kernel_size
        return self.tape.elementwise(
            lambda: [self.op([x], x.count, saves=[x], weights=weights, scratch=2 * wide, back=back)], x
        )[0]

    def gated_norm(self, x: Value, gate: Value) -> Value:
        wide = 0 if self.triton else x.count * self.sizes.widened
        scratch, back = (0, 0) if self.triton else (4 * x.count + 2 * wide, 12 * x.count + 2 * wide)
        return self.tape.elementwise(
            lambda: [self.op([x, gate], x.count, saves=[x, gate], scratch=scratch, back=back)], x, gate
        )[0]

    def situ_glu(self, gate: Value, up: Value, *weights: Value) -> Value:
        wide = gate.count * self.sizes.widened
        inputs = [gate, up, *weights]
        scratch, back = (0, 0) if self.triton else (8 * gate.count + 2 * wide, 12 * gate.count + 2 * wide)
        return self.tape.elementwise(
            lambda: [self.op(inputs, gate.count, saves=inputs, scratch=scratch, back=back)], *inputs
        )[0]

    def rounded(self, x: Value) -> Value:
        """To MXFP8, in quantization-aware training."""
        if not self.sizes.qat:
            return x
        scratch = 0 if self.triton else 8 * x.count
        return self.tape.elementwise(lambda: [self.op([x], x.count, passes_gradient=True, scratch=scratch)], x)[0]

    def kda(self, q: Value, k: Value, v: Value, forget: Value, write: Value, rows: int) -> Value:
        """For `rows` sequences. The values are wider than the keys under context parallelism."""
        size = self.model.kda_head_dim
        width = self.sizes.width
        places, values = q.count / size, size * v.count / q.count  # Tokens times heads.
        heads = self.model.kda_num_heads // self.sizes.tp
        length = places / heads / rows
        flops = 6 * places * size * values
        if self.triton:
            inputs = [q, k, v, forget, write]
            chunk = _TRITON_CHUNK
            places = -(-length // chunk) * chunk * rows * heads
            terms = places * (width * (3 * size + 2 * chunk) + 4 * size / chunk + 12)
            states = places * width * values * (2 * size / chunk + 1)
            back = states + max(terms - 3 * q.size, places * width * 6 * chunk)
            return self.op(inputs, v.count, saves=inputs, scratch=terms, back=back, flops=flops)
        q, k = (self._normalise(self.cast(x, 4), size) for x in (q, k))
        shifted = self.op([self.cast(forget, 4)], q.count, 4, passes_gradient=True)
        scaled = self.op([shifted], q.count, 4, saves=[shifted], back=shifted.size)
        decay = self.copy(self.op([scaled], q.count, 4, saves_output=True))
        beta = self.op([write], write.count, 4, saves_output=True)
        inputs = [q, k, decay, beta]
        if length % _TORCH_CHUNK:
            places = places / length * (padded := -(-length // _TORCH_CHUNK) * _TORCH_CHUNK)
            length = padded
            inputs = [self.copy(x, places * x.count / write.count) for x in inputs]
        block = 4 * rows * heads * min(length, _TORCH_BLOCK)
        state = 4 * rows * heads * size * values
        output = self.op(
            [*inputs, self.cast(v, 4)],
            v.count,
            4,
            saves=inputs,
            notes=4 * places * (3 * _TORCH_CHUNK + values) + state * -(-length // _TORCH_BLOCK),
            scratch=block * (4 * size + 3 * values) * (1 + (length > _TORCH_BLOCK)) + 2 * state,
            back=block * (9 * size + 3 * values + 2 * _TORCH_CHUNK) + 4 * state,
            flops=flops,
        )
        return self.cast(output, width)

    def tile_side(self, batch: float) -> int:
        """Of the PyTorch form's tiles of scores, for `batch` heads and rows."""
        return max(16, int(((1 << (27 if self.sizes.conditions.gpu else 19)) / batch) ** 0.5) // 16 * 16)

    def attention(self, q: Value, k: Value, v: Value) -> Value:
        """Over whole rows."""
        m = self.model
        size = m.qk_nope_head_dim + m.qk_rope_head_dim
        places = q.count / size
        flops = places * self.sizes.length * (size + m.v_head_dim)
        if self.triton:
            return self.op([q, k, v], v.count, saves=[q, k, v], saves_output=True, notes=4 * places, flops=flops)
        common = places * max(size, m.v_head_dim)
        count = v.count
        batch = places / self.sizes.length
        side = min(self.tile_side(batch), self.sizes.length)
        tiles = side * side * (1 + batch * (1 + (side < self.sizes.length)))
        self.tape.hold(q, k, scratch=(2 * q.size + tiles * self.sizes.width) * self.sizes.qk_clip)
        inputs = [self.copy(x, common) if x.count < common else x for x in (q, k, v)]
        output = self.op(inputs, common, saves=inputs, saves_output=True, notes=4 * places, flops=flops)
        return self.copy(output, count) if count < common else output

    def move(self, x: Value, count: float, indices: float = 0) -> Value:
        """`permute` or `combine`. Summing a token's rows takes a gathered copy of them, unless a kernel does it."""
        fused = self.triton or not (self.sizes.conditions.gpu or self.sizes.widened)
        copy = 0 if fused else max(count, x.count) * x.storage.width
        scratch = copy * (count < x.count)
        back = copy * (count > x.count)
        return self.op([x], count, x.storage.width, indices=indices, scratch=scratch, back=back)

    def loss(self, hidden: Value) -> Value:
        """It takes both gradients in the forward pass, a chunk of logits at a time."""
        sizes = self.sizes
        d = self.model.hidden_size
        vocabulary = self.model.vocab_size // sizes.tp
        tokens = hidden.count / d
        rows = min(tokens, _LOSS_ROWS if self.triton else max(1, _LOSS_LOGITS // vocabulary))
        logits = rows * vocabulary * (sizes.width + sizes.widened * (not self.triton))
        head = vocabulary * d
        return self.op(
            [hidden],
            1,
            notes=hidden.size + head * sizes.width,
            weights=head,
            scratch=logits + head * sizes.widened + rows * d * sizes.width,
            flops=2 * tokens * head,
            sent=("tp", 8 * tokens * (sizes.tp - 1), 0),
        )
