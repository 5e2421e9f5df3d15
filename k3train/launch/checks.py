"""Everything that can be refused before a process starts or a job queues."""

from __future__ import annotations

from k3train.config import Config, released
from k3train.config.saving import describe, differences
from k3train.data.sources import check_sources
from k3train.errors import InputError
from k3train.planner.layout import check_layout
from k3train.rundir import RunDir
from k3train.rundir.checkpoints import newest_state
from k3train.rundir.continuity import check_continues, check_same_tokenizer
from k3train.storage import locate


def check_run(config: Config) -> None:
    run = RunDir(config.run.dir)
    run.check_usable()
    state = newest_state(run)
    if state:
        check_continues(config, state)
    elif config.model.pretrained:
        check_pretrained(config)
    check_layout(config)
    tokenizer = check_sources(config)
    if state:
        check_same_tokenizer(state, tokenizer.name, tokenizer.fingerprint)


def check_pretrained(config: Config) -> None:
    """The MTP layer and the whole vision tower may be added or left out. The rest must be the folder's."""
    assert config.model.pretrained is not None
    ours, theirs = config.model.architecture, released.read_config(locate(config.model.pretrained)).architecture
    free = {"num_nextn_predict_layers", "initializer_range", "media_placeholder_token_id"}
    if not (ours["vision"] and theirs["vision"]):
        free.add("vision")
    if changes := differences(*({"model": {k: v for k, v in m.items() if k not in free}} for m in (theirs, ours))):
        raise InputError(
            f"the config changes the model of model.pretrained={config.model.pretrained}: {describe(changes)}"
        )
