"""Builds the tags and the dataset inputs of an MLflow run."""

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
from k3train.monitoring.format import layout_text, one_line
from k3train.monitoring.provenance import read_origin
from k3train.rundir import RunDir
from k3train.rundir.lease import Attempt, attempt_folder
from k3train.storage import locate
from k3train.storage.timeouts import within

if TYPE_CHECKING:
    from mlflow.entities import Dataset, DatasetInput

_LONGEST_NODE_LIST = 4000
_MANIFEST_SECONDS = 5


def attempt_tags(run: RunDir, attempt: Attempt, config: Config) -> dict[str, object]:
    """Returns the tags that say where an attempt ran, in which layout, with which code and as which user."""
    nodes = [attempt.host] if attempt.host else []
    with suppress(OSError):
        table = (attempt_folder(run, attempt.number) / "nodes.txt").read_text(errors="replace")
        nodes = [line.partition("\t")[0] for line in table.splitlines()]
    owner = None
    with suppress(OSError, KeyError):  # The user who ran the attempt, who need not be the one who runs k3 sync.
        owner = attempt_folder(run, attempt.number).owner()
    # An attempt that only rolled the run back has no origin.json. It changed no code, so an earlier one serves.
    origins = (read_origin(run, number) for number in range(attempt.number, 0, -1))
    origin: dict[str, Any] = next(filter(None, origins), {})
    commit = origin.get("commit")
    return {
        "k3.attempt": attempt.number,
        "k3.slurm_job": attempt.job,
        "k3.nodes": one_line(",".join(nodes), _LONGEST_NODE_LIST) or None,
        "k3.node_count": len(nodes) or None,
        "k3.ranks": world_size(config),
        "k3.layout": layout_text(config),
        "k3.commit": commit,
        "k3.code": origin.get("code"),
        "mlflow.user": owner,
        "mlflow.source.name": "k3train",
        "mlflow.source.git.commit": commit.removesuffix("-dirty") if commit else None,
    }


def dataset_inputs(config: Config) -> list[DatasetInput]:
    """Returns the run's datasets and RL tasks as MLflow inputs."""
    from mlflow.entities import DatasetInput, InputTag

    inputs = []
    for key, path in named_sources(config):
        context = "validation" if key == "data.validation" else "training"
        inputs.append(DatasetInput(_prepared_dataset(path), [InputTag("mlflow.data.context", context)]))
    for task in as_dict(config)["rl"]["tasks"]:
        inputs.append(DatasetInput(_task_dataset(task), [InputTag("mlflow.data.context", "rollouts")]))
    return inputs


def _prepared_dataset(path: str) -> Dataset:
    """Describes a dataset. The digest is of its content if this machine can read it, and otherwise of its path."""
    from mlflow.entities import Dataset

    digest = hashlib.sha256(path.encode()).hexdigest()
    profile = None
    if not path.startswith(BUILTIN_PREFIX):
        with suppress(InputError, OSError):
            manifest = within(_MANIFEST_SECONDS, path, lambda: Manifest.read(locate(path)))
            sizes = {"documents": manifest.documents, "tokens": manifest.tokens, "tokenizer": manifest.tokenizer.name}
            digest = manifest.fingerprint
            profile = json.dumps(sizes)
    source_type = "s3" if path.startswith("s3://") else "local"
    return Dataset(_dataset_name(path), digest[:16], source_type, json.dumps({"uri": path}), profile=profile)


def _task_dataset(task: dict[str, Any]) -> Dataset:
    """Describes an entry of ``rl.tasks``, which must be in its public form, with markers for private options."""
    from mlflow.entities import Dataset

    uri = task["path"] or task["environment"]
    source = json.dumps({"uri": uri})
    digest = hashlib.sha256(f"{source}{task['domain']}{task['options']}".encode()).hexdigest()
    profile = json.dumps({key: task[key] for key in ("environment", "domain", "weight")})
    return Dataset(_dataset_name(uri), digest[:16], "s3" if "s3://" in uri else "local", source, profile=profile)


def _dataset_name(uri: str) -> str:
    return uri.rstrip("/").rpartition("/")[2][:200]
