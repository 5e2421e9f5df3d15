"""A thread of each rank that sleeps until the agent asks where the rank is.

It holds the GIL as it reads the stacks, so it cannot harm a rank that is well, as faulthandler's signal could.
The one place that reads torch's flight recorder.
"""

from __future__ import annotations

import dis
import json
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

from k3train.launch.agent.error_messages import summary_of
from k3train.launch.agent.gpu_state import ask_driver, gpu_state, has_gpu
from k3train.launch.common.rpc import Connection
from k3train.launch.common.stacks import GpuState

_DEEPEST = 100
_KEPT_COLLECTIVES = 200
_WAITING_FILES = ("distributed_c10d.py", "launch/agent/store_client.py", "network/handshake.py")


def post_witness(agent: Connection, rank: int) -> None:
    threading.Thread(target=_serve, args=(agent, rank), name="k3-witness", daemon=True).start()


def _serve(agent: Connection, rank: int) -> None:
    """Answers in parts, the safest first: the driver may be what hangs, with the GIL held, or the file system."""
    while not agent.closed:
        for question in agent.receive(3600):
            serial = question["serial"]
            text, waits = _stacks()
            agent.send("stack", serial=serial, text=text, waits=waits, has_gpu=has_gpu())
            try:
                agent.send("gpu", serial=serial, state=gpu_state(question["hang_timeout_seconds"]), error=None)
            except RuntimeError as error:
                agent.send("gpu", serial=serial, state=GpuState.STUCK, error=summary_of(str(error)))
            with suppress(OSError, RuntimeError):
                record = ask_driver(_flight_record) if has_gpu() else _flight_record()
                agent.send("progress", serial=serial, progress=_progress(record))
                if question["folder"]:
                    _save(record, Path(question["folder"], f"rank-{rank:05d}.json"))
            agent.send("stack_end", serial=serial)


def _stacks() -> tuple[str, bool]:
    tops = sys._current_frames()
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    main = threading.main_thread().ident
    parts = []
    del tops[threading.get_ident()]
    for ident in sorted(tops, key=lambda ident: ident == main):
        calls = list(traceback.walk_stack(tops[ident]))[:_DEEPEST]
        lines = (f'  File "{at.f_code.co_filename}", line {line or 0} in {at.f_code.co_name}\n' for at, line in calls)
        parts.append(f"Thread {ident:#018x} [{names.get(ident, 'torch')}] (most recent call first):\n{''.join(lines)}")
    return "\n".join(parts), main in tops and _waits(tops[main])


def _waits(frame: FrameType) -> bool:
    """The flight recorder has none of gloo's sends and receives. This reads no source file, which could hang."""
    code = frame.f_code
    line = (op for op in dis.get_instructions(code) if op.positions and op.positions.lineno == frame.f_lineno)
    return code.co_filename.endswith(_WAITING_FILES) or any(op.argval == "wait" for op in line)


def _flight_record() -> dict[str, Any]:
    """NCCL has a recorder of its own."""
    record: dict[str, Any] = {"entries": []}
    for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json"):
        with suppress(AttributeError, KeyError, RuntimeError, ValueError):
            dump = json.loads(getattr(sys.modules["torch"]._C._distributed_c10d, name)())
            record = dump if len(dump["entries"]) >= len(record["entries"]) else record
    return record


def _is_open(entry: dict[str, Any]) -> bool:
    return not entry["retired"] and entry["state"] != "completed"


def _progress(record: dict[str, Any]) -> dict[str, Any]:
    """The number of the last collective that the rank has begun in each group, and its oldest that has not ended."""
    begun = dict[str, int]()
    oldest = None
    for entry in record["entries"]:
        group = None if entry["is_p2p"] else entry["process_group"][0]
        begun |= {group: entry["collective_seq_id"]} if group else {}
        if oldest is None and _is_open(entry):
            oldest = {"group": group, "number": entry["collective_seq_id"], "name": entry["profiling_name"]}
    return {"begun": begun, "open": oldest}


def _save(record: dict[str, Any], file: Path) -> None:
    older = record["entries"][:-_KEPT_COLLECTIVES]
    newest = record["entries"][-_KEPT_COLLECTIVES:]
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(record | {"entries": [*filter(_is_open, older), *newest]}))
