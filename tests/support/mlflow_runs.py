"""Reads a run back from MLflow."""

from k3train.monitoring.mlflow.client import connect


def tracked(uri, experiment):
    """Returns a client, the experiment's only run, and a function that gives its chart of a key."""
    client = connect(uri)
    (found,) = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    return (
        client,
        found,
        lambda key: sorted((p.step, p.value) for p in client.get_metric_history(found.info.run_id, key)),
    )
