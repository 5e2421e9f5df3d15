"""A thread in each rank that answers the agent's requests for the rank's stacks, GPU state and collectives.

It holds the GIL while it reads the stacks, so it cannot crash a healthy rank, as faulthandler's signal could. This is
the one place that reads torch's flight recorder, its log of recent collectives. As the rank's only reader of the
agent's messages, it also takes the engines' addresses.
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
from k3train.launch.common.messages import (
    DumpDone,
    DumpRankStack,
    EngineAddresses,
    RankCollectives,
    RankGpuState,
    RankStack,
)
from k3train.launch.common.rpc import Connection
from k3train.launch.common.stacks import GpuState
from k3train.parallel.overlap.turns import thread_with_turn
from k3train.posttrain.engines.addresses import JOB_ENGINES

_MOST_FRAMES = 100
_KEPT_COLLECTIVES = 200
# A thread whose innermost frame is in one of these files is taken to wait for other ranks.
_WAITING_FILES = ("distributed_c10d.py", "launch/agent/store_client.py", "network/handshake.py")


def start_stack_reporter(agent: Connection, rank: int) -> None:
    threading.Thread(target=_serve, args=(agent, rank), name="k3-stack-reporter", daemon=True).start()


def _serve(agent: Connection, rank: int) -> None:
    while not agent.closed:
        for message in agent.receive(3600):
            if isinstance(message, DumpRankStack):
                _answer(agent, rank, message)
            elif isinstance(message, EngineAddresses):
                JOB_ENGINES.urls = message.urls


def _answer(agent: Connection, rank: int, request: DumpRankStack) -> None:
    """Sends the answer in parts, the safest first. A later part may hang in the driver or in the file system."""
    serial = request.serial
    text, waits = _format_stacks()
    agent.send(RankStack(serial, text, waits, has_gpu()))
    try:
        agent.send(RankGpuState(serial, gpu_state(request.hang_timeout_seconds)))
    except RuntimeError as error:
        agent.send(RankGpuState(serial, GpuState.STUCK, summary_of(str(error))))
    with suppress(OSError, RuntimeError):
        record = ask_driver(_flight_record) if has_gpu() else _flight_record()
        agent.send(RankCollectives(serial, _progress(record)))
        if request.folder:
            _save_flight_record(record, Path(request.folder, f"rank-{rank:05d}.json"))
    agent.send(DumpDone(serial))


def _format_stacks() -> tuple[str, bool]:
    """Returns the other threads' stacks, and whether the main thread waits for other ranks.

    The stacks are in faulthandler's format, with the main thread last. While the overlapped schedule runs two passes,
    the thread that has the turn counts as the main one.
    """
    innermost = sys._current_frames()
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    main = thread_with_turn() or threading.main_thread().ident
    parts = []
    del innermost[threading.get_ident()]
    for ident in sorted(innermost, key=lambda ident: ident == main):
        calls = list(traceback.walk_stack(innermost[ident]))[:_MOST_FRAMES]
        lines = (f'  File "{at.f_code.co_filename}", line {line or 0} in {at.f_code.co_name}\n' for at, line in calls)
        parts.append(f"Thread {ident:#018x} [{names.get(ident, 'torch')}] (most recent call first):\n{''.join(lines)}")
    return "\n".join(parts), main in innermost and _waits(innermost[main])


def _waits(frame: FrameType) -> bool:
    """Whether the frame is in a call that waits for other ranks.

    This is judged from the code, since the flight recorder has none of gloo's sends and receives. It reads the bytecode
    and no source file, because the file system may hang. Any line that names ``wait``, as in ``work.wait()``, counts.
    """
    code = frame.f_code
    line = (op for op in dis.get_instructions(code) if op.positions and op.positions.lineno == frame.f_lineno)
    return code.co_filename.endswith(_WAITING_FILES) or any(op.argval == "wait" for op in line)


def _flight_record() -> dict[str, Any]:
    """Returns the fuller of torch's two flight recorders: the general one, and NCCL's own."""
    record: dict[str, Any] = {"entries": []}
    for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json"):
        with suppress(AttributeError, KeyError, RuntimeError, ValueError):
            dump = json.loads(getattr(sys.modules["torch"]._C._distributed_c10d, name)())
            record = dump if len(dump["entries"]) >= len(record["entries"]) else record
    return record


def _is_open(entry: dict[str, Any]) -> bool:
    """Whether the collective of this entry of the flight recorder has not ended."""
    return not entry["retired"] and entry["state"] != "completed"


def _progress(record: dict[str, Any]) -> dict[str, Any]:
    """Returns the sequence number of the last collective begun in each process group, and the oldest unfinished one.

    A point-to-point send or receive has None for its group.
    """
    begun = dict[str, int]()
    oldest = None
    for entry in record["entries"]:
        group = None if entry["is_p2p"] else entry["process_group"][0]
        if group:
            begun[group] = entry["collective_seq_id"]
        if oldest is None and _is_open(entry):
            oldest = {"group": group, "number": entry["collective_seq_id"], "name": entry["profiling_name"]}
    return {"begun": begun, "open": oldest}


def _save_flight_record(record: dict[str, Any], file: Path) -> None:
    """Writes the newest entries of the flight recorder, and any older ones that have not ended."""
    older = record["entries"][:-_KEPT_COLLECTIVES]
    newest = record["entries"][-_KEPT_COLLECTIVES:]
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(record | {"entries": [*filter(_is_open, older), *newest]}))
