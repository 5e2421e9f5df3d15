"""How long a pipeline's schedule takes, and how many activations it holds at a time."""

from __future__ import annotations

import functools
from collections import deque
from dataclasses import dataclass

from k3train.config import Config
from k3train.config.phases import PhaseSettings
from k3train.config.pipeline_split import incoming_residuals, stage_layers
from k3train.planner.activation_model import pipeline_order
from k3train.planner.activation_model.rank_memory import micro_batches
from k3train.planner.activation_model.sizes import Conditions, MicroBatchSizes
from k3train.planner.costs.compute import layer_seconds
from k3train.planner.costs.links import link_seconds, network_shares
from k3train.planner.hardware import Hardware

_DEFERRED = 0.37  # The weight gradients' share of a backward pass.
_UNHIDDEN_SEND = 0.7  # Of a gradient's message between two pairs of passes, measured on traces.
_ROUNDS = 4  # A schedule is run for this many rounds of micro-batches. Later ones take as long as the second.
ByStage = tuple[float, ...]


@dataclass(frozen=True)
class PipelineCost:
    """The cost of the pipeline. It depends on how the layers are split among its ranks, and on the schedule.

    `passes` and `bubble` are multiples of the time of one micro-batch through the whole model.
    """

    passes: float
    """The busiest rank's work in a step."""
    bubble: float
    """The time for which it waits for other stages and their messages."""
    paired: float
    """The share of the passes that the overlapped schedule runs together with another."""
    send_seconds: float
    """The time of one token's messages between all stages, in both directions."""
    layer_share: float
    """The largest share of the layers that one rank has."""
    stages: int
    layers_in_flight: float
    """The most layers, over all micro-batches, whose activations one rank holds at a time."""
    layers_deferred: float
    """The same for layers whose weight gradients a zero-bubble schedule has deferred."""
    residuals_in_flight: float
    """The most residual tensors that one rank has received and still holds."""

    @classmethod
    def of(
        cls, config: Config, phase: PhaseSettings, conditions: Conditions, hardware: Hardware, *, run: bool = True
    ) -> PipelineCost:
        """Returns the cost. Unless it may `run` the schedule, which takes some time, the `bubble` is 0."""
        parallel = config.parallel
        model = config.model
        pp = parallel.pp
        virtual = parallel.virtual_stages
        schedule = parallel.schedule
        count = micro_batches(config, phase)
        stages = stage_layers(config)
        sizes = MicroBatchSizes.of(config, phase, conditions)
        seconds = layer_seconds(sizes, config.frozen, hardware)
        whole = sum(map(sum, seconds))
        forward, backward = (tuple(sum(one[stage.start : stage.stop]) / whole for stage in stages) for one in seconds)
        # The residual tensors that are sent to each stage.
        sent = [0, *(len(incoming_residuals(stages, n, pp, model)) for n in range(1, len(stages)))]
        send = link_seconds(hardware.rates, model.hidden_size * sizes.itemsize, network_shares(config, hardware)["pp"])
        passes = count * max(sum(forward[rank::pp]) + sum(backward[rank::pp]) for rank in range(pp))
        bubble = 0.0
        if run and pp > 1:
            few = min(count, _ROUNDS * pp)
            end, period = run_schedule(schedule, pp, few, forward, backward, tuple(n * send / whole for n in sent))
            bubble = max(0.0, end + (count - few) * period - passes)
        if run and schedule == "1f1b" and virtual > 1:
            # Its order of sends and receives keeps the ranks in step: each pass takes as long as the slowest one then.
            slowest = sum(max(one[n : n + pp]) for one in (forward, backward) for n in range(0, len(stages), pp))
            bubble = max(bubble, (count + (pp - 1) / virtual) * slowest - passes)
        # These two are by rank.
        layers = [sum(map(len, stages[rank::pp])) for rank in range(pp)]
        in_flight = [
            min(count, (pipeline_order.warm_up(schedule, rank, pp, virtual, count) + 1) / virtual) for rank in range(pp)
        ]
        # A backward pass frees its layers while the forward pass beside it fills its own.
        freed = model.num_hidden_layers / len(stages) - 1 if schedule == "overlapped" and count > 1 else 0
        return cls(
            passes=passes,
            bubble=bubble,
            paired=max(0.0, 1 - pp / count) if schedule == "overlapped" else 0.0,
            send_seconds=2 * sum(sent) * send,
            layer_share=max(layers) / model.num_hidden_layers,
            stages=len(stages),
            layers_in_flight=max(n * held for n, held in zip(layers, in_flight, strict=True)) - freed,
            layers_deferred=layers[-1] * min(count, pp / virtual) if schedule == "zero_bubble" else 0,
            residuals_in_flight=max(sum(sent[rank::pp]) * held for rank, held in enumerate(in_flight)),
        )


@functools.lru_cache(maxsize=1024)
def run_schedule(
    schedule: str, ranks: int, count: int, forward: ByStage, backward: ByStage, sends: ByStage
) -> tuple[float, float]:
    """Returns when a step of `count` micro-batches ends, and the time that each takes in its second round.

    `forward` and `backward` have each stage's times, and `sends` that of a message to it. A pass begins when its rank
    is free and its input has arrived. Of two that run together, the forward pass ends early enough to hide its send.
    """
    last = len(forward) - 1
    work = {
        "forward": forward,
        "backward": backward,
        "backward_inputs": tuple((1 - _DEFERRED) * seconds for seconds in backward),
        "backward_weights": tuple(_DEFERRED * seconds for seconds in backward),
    }
    waiting = [
        deque(pipeline_order.slots(schedule, rank, ranks, len(forward) // ranks, count)) for rank in range(ranks)
    ]
    clocks = [0.0] * ranks
    # When each input arrives, by whether it is a forward pass's, its stage and its micro-batch.
    arrivals = {(True, 0, micro): 0.0 for micro in range(count)}
    while any(waiting):
        for rank, slots in enumerate(waiting):
            while slots:
                slot = slots[0]
                inputs = [arrivals.get((kind == "forward", stage, micro), -1.0) for kind, stage, micro in slot]
                if min(inputs) < 0:
                    break
                slots.popleft()
                now = max(clocks[rank], *inputs) + sum(work[kind][stage] for kind, stage, _ in slot)
                clocks[rank] = now
                is_alone = len(slot) == 1
                for kind, stage, micro in slot:
                    if kind == "forward" and stage == last:
                        arrivals[False, stage, micro] = now
                    elif kind == "forward":
                        arrivals[True, stage + 1, micro] = now + is_alone * sends[stage + 1]
                    elif kind != "backward_weights":
                        arrivals[False, stage - 1, micro] = now + (1 if is_alone else _UNHIDDEN_SEND) * sends[stage]
    if count < _ROUNDS * ranks:
        return max(clocks), 0.0
    return max(clocks), (arrivals[False, -1, 2 * ranks - 1] - arrivals[False, -1, ranks - 1]) / ranks
