"""Tells an error that says a form cannot work from one that says only that it could not be tried just now.

The first kind is a verdict, which a run keeps. Only what is listed here is one, so an unknown error never is.
"""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterator

from k3train.errors import InputError

# By name, since Triton need not be installed.
_COMPILER_ERRORS = {"CompilationError", "OutOfResources", "PTXASError", "InterpreterError"}
# Plain RuntimeErrors: of the compiler, of a launch, and of autograd for a result of the wrong shape.
_VERDICT_WORDS = re.compile(
    r"PassManager::run failed|out of (resource|shared memory)|too many resources requested"
    r"|Mismatch in shape|returned an invalid gradient"
)
# The compiler wraps whatever goes wrong while it runs, and ptxas needs memory and files like any program.
_ENVIRONMENT_WORDS = re.compile(
    r"(?i)\[Errno \d+\]|No space left|quota exceeded|Stale file|out of memory|Memory ?(Error|allocation)"
    r"|error code -(9|15)\b|could not (be )?open"
)


class TrialError(RuntimeError):
    """A form could not be tried, which says nothing of the form."""


def is_verdict(error: BaseException) -> bool:
    for link in error_chain(error):
        if isinstance(link, OSError | MemoryError | ImportError) or _ENVIRONMENT_WORDS.search(str(link)):
            return False
    if _COMPILER_ERRORS & {kind.__name__ for kind in type(error).__mro__}:
        return True
    if isinstance(error, InputError | NotImplementedError) or _VERDICT_WORDS.search(str(error)):
        return True
    # fla refuses shapes by these. So does Triton a missing libcuda, which is why it matters who raised them.
    raised_by_fla = any(module.startswith("fla.") for module in modules_in(error)[-1:])
    return raised_by_fla and type(error) in (AssertionError, ValueError)


def error_chain(error: BaseException) -> Iterator[BaseException]:
    """The error, and each one that led to it."""
    seen: set[int] = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        yield link
        link = link.__cause__ or link.__context__


def modules_in(error: BaseException) -> list[str]:
    """The module of each frame of the error's traceback, the innermost last."""
    return [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]


def in_one_line(error: BaseException) -> str:
    """The error's type and reason. Triton's compiler quotes the source first, and gives the reason last."""
    name = type(error).__name__
    lines = str(error).strip().splitlines() or [""]
    return f"{name}: {lines[-1 if 'Compil' in name else 0]:.300}"
