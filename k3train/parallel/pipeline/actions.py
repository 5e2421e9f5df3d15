"""The unit of a pipeline schedule."""

from __future__ import annotations

from typing import NamedTuple


class PipelineAction(NamedTuple):
    """A pass, a send or a receive, for one micro-batch of one stage."""

    # "forward" or "backward", or either after "send_" or "receive_". The zero-bubble schedule splits "backward" into
    # "backward_inputs" and "backward_weights".
    kind: str
    stage: int  # In the whole pipeline. Rank r has stages r, r + pp, and so on.
    micro: int  # The micro-batch.
