"""``k3 compare``: runs side by side, with their scaling laws."""

from __future__ import annotations

from typing import Annotated

import typer

from k3train.cli.common import Json, inform, print_json, say, shell_path


def compare(
    paths: Annotated[list[str], typer.Argument(metavar="RUN|SWEEP...", help="Run directories, or folders of them.")],
    plot: Annotated[
        str | None, typer.Option(metavar="FILE", help="Draw the curves and the fits into a .png, .svg or .pdf file.")
    ] = None,
    metric: Annotated[
        str, typer.Option(metavar="NAME", help="The validation loss to fit, such as val_loss/code.")
    ] = "val_loss",
    baseline: Annotated[
        str | None,
        typer.Option(
            metavar="LADDER", help="The ladder to measure the others by: a part of its name. By default, the first."
        ),
    ] = None,
    best: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY", help="At each size, fit the best value of this setting, such as optim.lr."),
    ] = None,
    assume_comparable: Annotated[
        bool, typer.Option("--assume-comparable", help="Fit even losses whose validation data or tokenizers differ.")
    ] = False,
    mlflow: Annotated[bool, typer.Option("--mlflow", help="Put the table and the plot on the sweep's page.")] = False,
    json: Json = False,
) -> None:
    """Show runs side by side, with the settings that differ.

    For each ladder of sizes, fit loss against compute. For two or more, give the compute multiplier.
    """
    from k3train.cli.render.compare import comparison_text
    from k3train.storage import locate
    from k3train.workflows.compare.comparison import CompareOptions, Comparison

    comparison = Comparison(paths, CompareOptions(metric, baseline, best or (), assume_comparable))
    values = comparison.as_json()
    if plot:
        from k3train.workflows.compare.plot import format_of, render

        locate(plot).write_bytes(render(comparison, format_of(plot)))
    if json:
        print_json(values)
    else:
        say(comparison_text(values))
    if plot:
        inform(f"The plot is in {shell_path(plot)}")
    elif not json and not mlflow:
        inform("For a plot, add --plot compare.png")
    if mlflow:
        from k3train.workflows.compare.publish import publish

        groups = publish(comparison, comparison_text(values))
        inform(f"The table and the plot are among the artifacts of {', '.join(groups)} in MLflow")
