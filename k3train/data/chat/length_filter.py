"""Which conversations a run leaves out because they are longer than its rows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from k3train.config import Config
from k3train.config.phases import key_of, stages_of
from k3train.data.chat.length_index import Selection
from k3train.data.dataset import Dataset
from k3train.data.manifest import Manifest, training_tokens
from k3train.storage import StoragePath


@dataclass(frozen=True)
class LengthFilter:
    use: str  # training or validation
    key: str  # From which the length comes.
    seq_len: int
    conversations: int
    too_long: int
    longest: int

    def describe(self, path: str) -> str:
        return (
            f"{self.too_long:,} of the {self.conversations:,} conversations for {self.use} in {path} are longer than "
            f"{self.key}={self.seq_len}, and are left out, never cut. The longest has {self.longest:,} tokens"
        )


def fits(config: Config, path: str, folder: StoragePath, manifest: Manifest) -> Iterator[LengthFilter]:
    """For each length at which the run reads the dataset, and which some conversation exceeds."""
    assert manifest.chat
    edge = training_tokens(manifest, config.data.holdout)
    uses = dict[tuple[str, int, int], str]()
    validates = any(source.path == path for source in config.data.validation)
    for stage in reversed(stages_of(config)):
        trains = any(source.path == path and source.weight != 0 for source in stage.sources)
        if stage.seq_len < manifest.chat.longest:
            key = key_of(config, stage, "seq_len")
            uses |= {("training", stage.seq_len, edge): key} if trains else {}
            if validates or (trains and not config.data.validation):
                uses["validation", stage.seq_len, 0 if validates else edge] = key
    for (use, seq_len, start), key in sorted(uses.items()):
        counts = Selection(Dataset(folder), start, after=use == "validation").counts
        if too_long := sum(count for length, count in counts.items() if length > seq_len):
            yield LengthFilter(use, key, seq_len, sum(counts.values()), too_long, max(counts))
