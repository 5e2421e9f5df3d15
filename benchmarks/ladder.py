"""the compute multiplier of AttnRes over a plain residual stream, on two small ladders"""

from __future__ import annotations

import json
from pathlib import Path

from benchmarks.measure import k3, report
from k3train.workflows.compare.text import law_text, multiplier_text


def main(folder: Path) -> None:
    k3("sweep", Path(__file__).with_suffix(".yaml"), "--dir", folder, "--local")
    comparison = json.loads(k3("compare", folder, "--json"))
    for ladder in comparison["ladders"]:
        report(ladder["name"], ", ".join(f"{point['size']} {point['loss']:.3f}" for point in ladder["points"]))
        report("  its fit", law_text(ladder["fit"], "val_loss") if ladder["fit"] else "; ".join(ladder["notes"]))
    (multiplier,) = comparison["multipliers"]
    report("compute multiplier of AttnRes, with its 95% interval", multiplier["reason"] or multiplier_text(multiplier))
