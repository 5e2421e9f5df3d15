"""Classifies the errors that a backend raises during its trial.

A *verdict* shows that the backend cannot work here, such as a kernel that the compiler rejects. The run records it and
does without that backend. Any other error, such as a full disk, shows only that the backend could not be tried just
now. For our own kernels only the errors listed here are verdicts, so an unknown error never is.

For another library, every error is a verdict unless it points to the machine. Libraries refuse a card, a shape or a
version of torch with errors of all kinds, and one that merely happens to be installed must not stop a run.
"""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterator

from k3train.errors import InputError
from k3train.kernels.launch_settings import split_backend

# Triton's exception classes, by name, since Triton need not be installed.
_COMPILER_ERRORS = {"CompilationError", "OutOfResources", "PTXASError", "InterpreterError"}
# Verdicts that come as plain RuntimeErrors: from the compiler, from a launch, and from autograd for a wrong shape.
_VERDICT_WORDS = re.compile(
    r"PassManager::run failed|out of (resource|shared memory)|too many resources requested"
    r"|Mismatch in shape|returned an invalid gradient"
)
# Signs that the machine is at fault. They overrule the class of an error: Triton's compiler wraps every exception that
# occurs while it runs, and ptxas can run out of memory or disk like any program. The codes -9 and -15 mean that ptxas
# was killed by SIGKILL or SIGTERM.
_ENVIRONMENT_WORDS = re.compile(
    r"(?i)\[Errno \d+\]|No space left|quota exceeded|Stale file|out of memory|Memory ?(Error|allocation)"
    r"|error code -(9|15)\b|could not (be )?open|uncorrectable ECC"
)


class TrialError(RuntimeError):
    """A backend could not be tried. This does not mean that the backend is faulty."""


def is_verdict(error: BaseException, backend: str) -> bool:
    """Returns whether `error` shows that `backend` cannot work, rather than a fault of the machine."""
    causes = list(error_chain(error))
    if any(isinstance(cause, OSError | MemoryError) or _ENVIRONMENT_WORDS.search(str(cause)) for cause in causes):
        return False
    if split_backend(backend)[0] not in ("torch", "triton"):
        return True
    if any(isinstance(cause, ImportError) for cause in causes):
        return False
    if _COMPILER_ERRORS & {error_type.__name__ for error_type in type(error).__mro__}:
        return True
    return isinstance(error, InputError | NotImplementedError) or bool(_VERDICT_WORDS.search(str(error)))


def error_chain(error: BaseException) -> Iterator[BaseException]:
    """Yields the error, then its cause or context, and so on back to the first."""
    seen: set[int] = set()
    cause: BaseException | None = error
    while cause is not None and id(cause) not in seen:
        seen.add(id(cause))
        yield cause
        cause = cause.__cause__ or cause.__context__


def modules_in(error: BaseException) -> list[str]:
    """Returns the module name of each frame of the error's traceback, the innermost last."""
    return [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]


def in_one_line(error: BaseException) -> str:
    """Formats the error as its type and one line of its message.

    That is the first line, except for Triton's compiler, which quotes the source first and gives the reason last.
    """
    name = type(error).__name__
    lines = str(error).strip().splitlines() or [""]
    return f"{name}: {lines[-1 if 'Compil' in name else 0]:.300}"
