"""The fixture that runs a test on both releases of the MLflow server."""

import pytest

from tests.support.services import MLFLOW_PASSWORD


@pytest.fixture(params=["mlflow_server", "old_mlflow_server"])
def any_mlflow_server(request, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "admin")
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", MLFLOW_PASSWORD)
    return request.getfixturevalue(request.param)
