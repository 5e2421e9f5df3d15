"""Reads the results of a cluster check from its event log."""

from __future__ import annotations

from dataclasses import fields, replace

from k3train.rundir import RunDir
from k3train.rundir.cluster_check import Finding
from k3train.rundir.events import Checked, Faulted, Resumed


def rank_findings(run: RunDir) -> list[Finding]:
    """Returns the checks that the ranks have reported so far.

    A restart repeats checks. The latest result of each counts, except that a failure is never replaced.
    """
    findings: dict[str, Finding] = {}
    for event in run.events.entries():
        if not isinstance(event, Checked):
            continue
        has_failed = event.name in findings and findings[event.name].status == "failed"
        if not has_failed:
            findings[event.name] = Finding(**{field.name: getattr(event, field.name) for field in fields(Finding)})
    return list(findings.values())


def all_findings(run: RunDir, failure: str | None) -> list[Finding]:
    """Returns the ranks' findings, completed with what only the supervisor saw: the resume, and unplanned faults.

    `failure` is why the job did not finish, or None if it did.
    """
    findings = rank_findings(run)
    events = run.events.entries()
    faults = [event for event in events if isinstance(event, Faulted)]
    # The check kills one rank on purpose, after a save.
    planned = next((fault for fault in faults if fault.fault_class == "killed" and fault.checkpoint_step), None)
    resumed = None
    if planned:
        resumed = next((event for event in events if isinstance(event, Resumed) and event.time > planned.time), None)
    for index, finding in enumerate(findings):
        if finding.check != "resume" or finding.status != "passed":
            continue
        if planned and resumed:
            detail = f"resumed after {resumed.time - planned.time:.0f} s; {finding.detail}"
            findings[index] = replace(finding, detail=detail)
        else:
            findings[index] = replace(finding, status="failed", detail="the run did not go on from its checkpoint")
    unplanned = [fault for fault in faults if fault is not planned]
    if failure:
        findings.append(Finding("job", "the other checks", "failed", f"they did not run, as the job {failure}"))
    elif not any(finding.check == "resume" for finding in findings):  # The resume is the last check.
        findings.append(Finding("job", "the other checks", "failed", "the job finished without them"))
    elif unplanned:
        detail = f"{unplanned[0].node or 'the job'}: {unplanned[0].message}"
        findings.append(Finding("job", "a fault that was not planned", "failed", detail))
    return findings
