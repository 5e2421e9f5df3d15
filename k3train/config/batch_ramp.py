"""The batch ramp: the global batch rises in equal increments, for equal numbers of steps, to the first phase's."""

from __future__ import annotations

from k3train.config.schema import Config
from k3train.errors import InputError

# Every checkpoint lists the sources once for each size so far.
_MOST_SIZES = 256


def _full_batch(config: Config) -> int:
    return (config.stages and config.stages[0].global_batch) or config.train.global_batch


def ramp_sizes(config: Config) -> range:
    """Returns the batch sizes below the full one through which the ramp goes. It is empty without a ramp."""
    start = config.train.batch_ramp_start
    return range(start, _full_batch(config), config.train.batch_ramp_increment or start) if start else range(0)


def ramp_batch(config: Config, step: int) -> int | None:
    """Returns the ramp's batch at `step`, or None if that is not in a ramp."""
    sizes = ramp_sizes(config)
    steps = config.train.batch_ramp_steps or 0
    return sizes[(step - 1) * len(sizes) // steps] if sizes and step <= steps else None


def ramp_boundaries(config: Config) -> set[int]:
    """Returns the steps at which the ramp raises the batch. The last is the first step after the ramp."""
    count = len(ramp_sizes(config))
    steps = config.train.batch_ramp_steps or 0
    return {-(-index * steps // count) + 1 for index in range(1, count + 1)}


def check_ramp(config: Config, *, is_new: bool) -> None:
    """Refuses a ramp of too many sizes, or one that does not rise. Only a run that `is_new` is held to the second."""
    sizes = ramp_sizes(config)
    if is_new and not sizes:
        raise InputError(
            f"train.batch_ramp_start={sizes.start} must be below the global batch of {sizes.stop} sequences, to which "
            "the ramp rises. train.batch_ramp_start=null turns the ramp off."
        )
    if len(sizes) > _MOST_SIZES:
        raise InputError(
            f"the batch ramp from {sizes.start} to {sizes.stop} by {sizes.step} has {len(sizes)} sizes, and at most "
            f"{_MOST_SIZES} are allowed. Raise train.batch_ramp_increment."
        )
