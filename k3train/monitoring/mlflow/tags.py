"""What an MLflow run says about itself: its tags and its datasets."""

from __future__ import annotations

import hashlib
import json
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from k3train.config import Config
from k3train.config.fields import BUILTIN_PREFIX
from k3train.config.parallel_checks import world_size
from k3train.config.serialize import as_dict
from k3train.data.manifest import Manifest
from k3train.data.sources import named_sources
from k3train.errors import InputError
from k3train.monitoring.provenance import read_origin
from k3train.monitoring.report.incidents import one_line
from k3train.rundir import RunDir
from k3train.rundir.lease import Attempt, attempt_folder
from k3train.storage import locate
from k3train.storage.timeouts import within

if TYPE_CHECKING:
    from mlflow.entities import DatasetInput

_LONGEST_NODE_LIST = 4000
_MANIFEST_SECONDS = 5


def layout(config: Config) -> str:
    return " ".join(f"{axis}={getattr(config.parallel, axis) or 1}" for axis in ("dp", "tp", "cp", "pp", "ep"))


def attempt_tags(run: RunDir, attempt: Attempt, config: Config) -> dict[str, object]:
    nodes = [attempt.host] if attempt.host else []
    with suppress(OSError):
        table = (attempt_folder(run, attempt.number) / "nodes.txt").read_text(errors="replace")
        nodes = [line.partition("\t")[0] for line in table.splitlines()]
    owner = None
    with suppress(OSError, KeyError):  # Not whoever runs k3 sync.
        owner = attempt_folder(run, attempt.number).owner()
    # An attempt that only rolled the run back has no record, and changed no code.
    origin: dict[str, Any] = next(filter(None, (read_origin(run, n) for n in range(attempt.number, 0, -1))), {})
    commit = origin.get("commit")
    return {
        "k3.attempt": attempt.number,
        "k3.slurm_job": attempt.job,
        "k3.nodes": one_line(",".join(nodes), _LONGEST_NODE_LIST) or None,
        "k3.node_count": len(nodes) or None,
        "k3.ranks": world_size(config),
        "k3.layout": layout(config),
        "k3.commit": commit,
        "k3.code": origin.get("code"),
        "mlflow.user": owner,
        "mlflow.source.name": "k3train",
        "mlflow.source.git.commit": commit and commit.removesuffix("-dirty"),
    }


def dataset_inputs(config: Config) -> list[DatasetInput]:
    """The digest is of the content, where this machine can read the dataset, and otherwise of its path."""
    from mlflow.entities import Dataset, DatasetInput, InputTag

    inputs = []
    for key, path in named_sources(config):
        digest = hashlib.sha256(path.encode()).hexdigest()
        profile = None
        if not path.startswith(BUILTIN_PREFIX):
            with suppress(InputError, OSError):
                found = within(_MANIFEST_SECONDS, path, lambda path=path: Manifest.read(locate(path)))  # type: ignore[misc]
                sizes = {"documents": found.documents, "tokens": found.tokens, "tokenizer": found.tokenizer.name}
                digest = found.fingerprint
                profile = json.dumps(sizes)
        name = path.rstrip("/").rpartition("/")[2][:200]
        kind = "s3" if path.startswith("s3://") else "local"
        dataset = Dataset(name, digest[:16], kind, json.dumps({"uri": path}), profile=profile)
        use = InputTag("mlflow.data.context", "validation" if key == "data.validation" else "training")
        inputs.append(DatasetInput(dataset, [use]))
    for task, public in zip(config.rl.tasks, as_dict(config)["rl"]["tasks"], strict=True):
        source = json.dumps({"uri": task.path or task.environment})
        name = (task.path or task.environment).rstrip("/").rpartition("/")[2][:200]
        digest = hashlib.sha256(f"{source}{task.domain}{public['options']}".encode()).hexdigest()
        profile = json.dumps({"environment": task.environment, "domain": task.domain, "weight": task.weight})
        dataset = Dataset(name, digest[:16], "s3" if "s3://" in source else "local", source, profile=profile)
        inputs.append(DatasetInput(dataset, [InputTag("mlflow.data.context", "rollouts")]))
    return inputs
