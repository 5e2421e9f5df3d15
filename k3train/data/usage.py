"""Counts the tokens and epochs that a run trains on from each source. It reads manifests, and no tokens.

The counts come from the loader's own arithmetic (`DataState`), so each is exact, or else None.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from k3train.config import Config
from k3train.config.data import DataSource
from k3train.config.loader import from_dict
from k3train.config.phases import phase_at, steps_by_segment
from k3train.config.source_names import folder_names, source_names
from k3train.data.manifest import Manifest, training_tokens
from k3train.data.mixture import source_weights
from k3train.data.repeats import epoch_tokens
from k3train.data.sources import find_dataset
from k3train.data.state import DataState, MixturePhase, SourceWeight
from k3train.errors import K3Error
from k3train.storage import StoragePath
from k3train.storage.timeouts import in_background

Values = dict[str, Any]
_LOCAL_SECONDS = 5  # How long the manifests may take, on a file system that hangs.
_REMOTE_SECONDS = 15


@dataclass
class _Count:
    """What a run has had of one source. None stands for a figure that needs a dataset which cannot be read."""

    tokens: int | None = 0
    epochs: float | None = 0.0
    skipped_tokens: int = 0


class DataUsage:
    """The data of a whole run: what its newest checkpoint records, and from there on what its config asks for.

    Args:
        config: The run's config. It must not be one of RL, which has no sources.
        saved: The state of the run's newest checkpoint, if it has one.
        skips: The batches that the run's rollbacks skip, each as a step and a count.
        remote: Whether to read the manifests in S3. Otherwise the checkpoint says what is known of those datasets.
    """

    def __init__(
        self, config: Config, saved: Values | None, skips: Sequence[tuple[int, int]] = (), *, remote: bool = False
    ) -> None:
        saved = saved or {}
        self._config = config
        self._remote = remote
        self.saved_step: int = saved.get("step", 0)
        gaps = [(step, count) for step, count in saved.get("gaps", ())]
        gaps += [(step, count) for step, count in skips if step > self.saved_step]
        self._past = DataState.from_json(saved.get("data", []), gaps)
        self._saved_config = from_dict(saved["config"]) if self._past.phases else None
        self._may_be_chat = bool(saved.get("tokenizer", {}).get("chat"))
        self._fingerprints: dict[str, str] = {share.path: share.dataset for share in _shares_in(self._past)}
        self._fingerprints |= saved.get("fingerprints", {})  # By path.
        self._found: dict[str, tuple[StoragePath, Manifest] | None] = {}  # By path. None if it cannot be read.
        self._mixtures: dict[tuple[DataSource, ...], tuple[SourceWeight, ...]] = {}
        self._undivided: set[tuple[SourceWeight, ...]] = set()  # Mixtures by size, with a size that is unknown.
        self._epochs: dict[tuple[str, int], int | None] = {}
        if self._saved_config:
            saved_sources = phase_at(self._saved_config, self.saved_step).sources
            self._mixtures[saved_sources] = self._past.phase(self.saved_step).shares
        self._read_manifests(share.path for share in _shares_in(self._past))
        self.state = self.continued_under(config)
        self.last_step = max(config.train.steps, self.saved_step)
        self._at_end = self._counts(self.state, self.last_step)

    def continued_under(self, config: Config) -> DataState:
        """Returns the data state of the run if it goes on from its checkpoint with `config`."""
        ahead = [segment for segment, _ in steps_by_segment(config, self.saved_step)]
        mixtures = {phase.sources for phase in ahead} - self._mixtures.keys()
        self._read_manifests(source.path for sources in mixtures for source in sources)
        self._mixtures |= {sources: self._resolved(sources) for sources in mixtures}
        state = self._past
        for phase in ahead:
            shares = self._mixtures[phase.sources]
            first_step = max(phase.first_step, self.saved_step + 1)
            state = state.continued(
                MixturePhase(first_step, phase.seq_len, phase.global_batch, config.run.seed, shares)
            )
        return state

    def sources(self, step: int, state: DataState | None = None) -> list[Values]:
        """Returns each source's name, path and size, and what the run has had of it by `step` and by its last step.

        `state` is the one that led to `step`, if the run's config has changed since.
        """
        state = state or self.state
        so_far = self._counts(state, step)
        shares = {share.dataset: share for share in (*_shares_in(state), *_shares_in(self.state))}
        names = self._names(shares.values())
        return [
            {
                "name": names[dataset],
                "path": share.path,
                "dataset_tokens": share.tokens or None,
                "tokens": so_far[dataset].tokens,
                "epochs": so_far[dataset].epochs,
                "skipped_tokens": so_far[dataset].skipped_tokens,
                "tokens_at_end": self._at_end[dataset].tokens,
                "epochs_at_end": self._at_end[dataset].epochs,
            }
            for dataset, share in shares.items()
        ]

    def phases(self) -> list[Values]:
        """Returns each stretch of steps with one length, batch and mixture, with each source's share by its name."""
        names = self._names(_shares_in(self.state))
        found = []
        for phase, last_step in _stretches(self.state, self.last_step):
            total = sum(share.weight for share in phase.shares)
            is_known = phase.shares not in self._undivided
            found.append(
                {
                    "first_step": phase.first_step,
                    "last_step": last_step,
                    "seq_len": phase.seq_len,
                    "global_batch": phase.global_batch,
                    "tokens": (last_step - phase.first_step + 1) * phase.global_batch * phase.seq_len,
                    "mixture": {
                        names[share.dataset]: share.weight / total if is_known else None for share in phase.shares
                    },
                }
            )
        return found

    def _counts(self, state: DataState, step: int) -> dict[str, _Count]:
        """Returns what the steps up to `step` have trained on, by each dataset's fingerprint."""
        counts: dict[str, _Count] = defaultdict(_Count)
        for phase, last_step in _stretches(state, step):
            trained, skipped = _trained_and_skipped(phase, last_step, state.gaps)
            for share in phase.shares:
                count = counts[share.dataset]
                if phase.shares in self._undivided or count.tokens is None:
                    counts[share.dataset] = _Count(None, None)
                    continue
                tokens = trained[share.dataset]
                epoch = self._epoch_tokens(share, phase.seq_len)
                count.tokens += tokens
                count.skipped_tokens += skipped[share.dataset]
                count.epochs = count.epochs + tokens / epoch if epoch and count.epochs is not None else None
        return counts

    def _read_manifests(self, paths: Iterable[str]) -> None:
        """Reads the manifests at these paths, all at once. One that fails or does not answer counts as missing."""
        new = {path for path in paths if path not in self._found and (self._remote or not path.startswith("s3://"))}
        reads = {path: in_background(partial(find_dataset, path)) for path in new}
        done = wait(reads.values(), _REMOTE_SECONDS if self._remote else _LOCAL_SECONDS).done
        for path, read in reads.items():
            self._found[path] = read.result() if read in done and not read.exception() else None

    def _resolved(self, sources: tuple[DataSource, ...]) -> tuple[SourceWeight, ...]:
        """Returns a mixture's datasets and weights, as the loader does if all of its manifests could be read."""
        found = {source.path: dataset for source in sources if (dataset := self._found.get(source.path))}
        holdout = self._config.data.holdout
        self._fingerprints |= {path: manifest.fingerprint for path, (_, manifest) in found.items()}
        if all(source.path in found for source in sources):
            return source_weights(sources, holdout, found.__getitem__)
        sizes = {share.dataset: share.tokens for share in _shares_in(self._past)}
        sizes |= {manifest.fingerprint: training_tokens(manifest, holdout) for _, manifest in found.values()}
        weights: dict[str, float] = defaultdict(float)
        paths = {}
        for source in sources:
            # The path stands for the fingerprint of a dataset that has never been read, and 0 for its size.
            dataset_id = self._fingerprints.setdefault(source.path, source.path)
            weights[dataset_id] += 1.0 if source.weight is None else source.weight
            paths[dataset_id] = source.path
        shares = tuple(
            SourceWeight(key, sizes.get(key, 0), weight, paths[key]) for key, weight in weights.items() if weight
        )
        if len(shares) > 1 and all(source.weight is None for source in sources):
            self._undivided.add(shares)
        return shares

    def _epoch_tokens(self, share: SourceWeight, seq_len: int) -> int | None:
        """Returns the tokens of a source's epoch, if they are known. Those of conversations need the dataset."""
        key = (share.dataset, seq_len)
        if key not in self._epochs:
            datasets = (found for found in self._found.values() if found and found[1].fingerprint == share.dataset)
            self._epochs[key] = None
            if dataset := next(datasets, None):
                with suppress(K3Error, OSError):
                    self._epochs[key] = epoch_tokens(*dataset, share.tokens, seq_len)
            elif not self._may_be_chat:
                self._epochs[key] = share.tokens or None
        return self._epochs[key]

    def _names(self, shares: Iterable[SourceWeight]) -> dict[str, str]:
        """Returns a name for each dataset, by its fingerprint: the config's, or else its folder's. No two are equal."""
        paths = {share.dataset: share.path for share in shares}
        names: dict[str, str] = {}
        for config in filter(None, (self._config, self._saved_config)):
            for path, name in source_names(config).items():
                dataset = self._fingerprints.get(path)
                if dataset in paths and name not in names.values():
                    names.setdefault(dataset, name)
        for dataset, path in paths.items():
            if dataset not in names:
                names[dataset] = folder_names([path], taken=set(names.values()))[path]
        return names


def _shares_in(state: DataState) -> Iterator[SourceWeight]:
    """Yields the sources of the run's own phases, without those of the run behind ``model.pretrained``."""
    return (share for phase in state.phases if phase.first_step > 0 for share in phase.shares)


def _stretches(state: DataState, step: int) -> Iterator[tuple[MixturePhase, int]]:
    """Yields the run's own phases that have begun by `step`, each with its last step up to there."""
    last_steps = [*(phase.first_step - 1 for phase in state.phases[1:]), step]
    for phase, last_step in zip(state.phases, last_steps, strict=False):
        if 0 < phase.first_step <= min(last_step, step):
            yield phase, min(last_step, step)


def _trained_and_skipped(
    phase: MixturePhase, last_step: int, gaps: Sequence[tuple[int, int]]
) -> tuple[dict[str, int], dict[str, int]]:
    """Returns each dataset's tokens in the batches of a phase up to `last_step`, and in those that it skips."""
    unbroken = DataState([phase])
    offsets = {share.dataset: share.offset for share in phase.shares}

    def read_after(batches: int) -> dict[str, int]:
        return offsets | unbroken.tokens_read(phase.first_step - 1 + batches)

    skipped = dict.fromkeys(offsets, 0)
    skipped_batches = 0
    for step, count in sorted(gaps):
        if phase.first_step <= step <= last_step:
            before = read_after(step - phase.first_step + skipped_batches)
            skipped_batches += count
            after = read_after(step - phase.first_step + skipped_batches)
            skipped = {dataset: tokens + after[dataset] - before[dataset] for dataset, tokens in skipped.items()}
    read = read_after(last_step - phase.first_step + 1 + skipped_batches)
    return {dataset: read[dataset] - offsets[dataset] - skipped[dataset] for dataset in offsets}, skipped
