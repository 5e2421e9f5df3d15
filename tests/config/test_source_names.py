"""The names of a config's datasets."""

import pytest

from k3train.config import load_config
from k3train.config.serialize import as_dict
from k3train.config.source_names import check_names, folder_names, source_names
from k3train.errors import InputError
from k3train.monitoring.metric_names import named_metrics


def test_a_dataset_has_its_folders_name_unless_the_config_gives_one():
    config = load_config(
        "tiny",
        [
            "data.sources=[/d/web/train, /d/code/train/, builtin:riddles, {path: /d/x, name: books, weight: 0}]",
            "stages=[{steps: 1}, {steps: 1, sources: [s3://bucket/long, /d/x]}]",
            "data.validation=[/held/books]",
        ],
    )
    names = ["web-train", "code-train", "riddles", "books", "long", "held-books"]
    assert list(source_names(config).values()) == names
    assert as_dict(config)["data"]["validation"] == [{"path": "/held/books", "weight": None}]


def test_any_folders_get_distinct_names_that_mlflow_takes_unchanged():
    paths = [
        "/d/c++",
        "/d/c##",
        "/d/..x",
        "/d/中文 (v2)",
        "/a",
        "/b/a",
        "s3://a",
        "/",
        f"/p/{'n' * 200}",
        f"/q/{'n' * 200}",
    ]
    names = list(folder_names(paths).values())
    assert len(set(names)) == len(paths) and names[3] == "中文__v2_"
    assert list(named_metrics({f"g/{name}": 1 for name in names})) == [f"g/{name}" for name in names]


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ("[{path: /a, name: x}, {path: /b, name: x}]", "/a and /b both have name: x"),
        ("[{path: /a, name: x}, {path: /a, name: y}]", "two names, x and y"),
        ("[{path: /a, name: c++}]", "names a metric"),
    ],
)
def test_a_name_that_cannot_serve_is_refused(sources, message):
    with pytest.raises(InputError, match=message):
        check_names(load_config("tiny", [f"data.sources={sources}"]))
