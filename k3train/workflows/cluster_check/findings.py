"""What a check's journal says."""

from __future__ import annotations

from dataclasses import fields, replace

from k3train.rundir import RunDir
from k3train.rundir.cluster_check import Finding
from k3train.rundir.events import Checked, Faulted, Resumed


def findings(run: RunDir) -> list[Finding]:
    """A restart repeats checks. One that has failed once stays failed."""
    found: dict[str, Finding] = {}
    for event in run.events.entries():
        if isinstance(event, Checked) and not (event.name in found and found[event.name].status == "failed"):
            found[event.name] = Finding(**{field.name: getattr(event, field.name) for field in fields(Finding)})
    return list(found.values())


def verdict(run: RunDir, failure: str | None) -> list[Finding]:
    """The ranks' findings, with what only the supervisor saw. `failure` is why the job did not finish."""
    found = findings(run)
    events = run.events.entries()
    faults = [event for event in events if isinstance(event, Faulted)]
    planned = next((fault for fault in faults if fault.fault_class == "killed" and fault.checkpoint_step), None)
    resumed = planned and next((e for e in events if isinstance(e, Resumed) and e.time > planned.time), None)
    for index, finding in enumerate(found):
        if finding.check == "resume" and finding.status == "passed":
            found[index] = (
                replace(finding, detail=f"resumed after {resumed.time - planned.time:.0f} s; {finding.detail}")
                if planned and resumed
                else replace(finding, status="failed", detail="the run did not go on from its checkpoint")
            )
    if failure:
        found.append(Finding("job", "the other checks", "failed", f"they did not run, as the job {failure}"))
    elif not any(finding.check == "resume" for finding in found):
        found.append(Finding("job", "the other checks", "failed", "the job finished without them"))
    elif others := [fault for fault in faults if fault is not planned]:
        detail = f"{others[0].node or 'the job'}: {others[0].message}"
        found.append(Finding("job", "a fault that was not planned", "failed", detail))
    return found
