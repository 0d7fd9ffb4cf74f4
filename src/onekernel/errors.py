"""Failures that users should read as one message, each with its exit status."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches


class OnekernelError(Exception):
    """A failure with a known cause."""

    exit_status = 1


class InputError(OnekernelError, ValueError):
    """Bad input or configuration."""

    exit_status = 2


class Stopped(OnekernelError):
    """The job stopped on request, and the same command resumes it."""

    exit_status = 75


def some(names: Collection[object], limit: int = 5) -> str:
    """The first few names, for a message."""
    shown = ", ".join(str(name) for name, _ in zip(names, range(limit), strict=False))
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to a misspelt word, or else lists the choices."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    if close := get_close_matches(word.lower(), by_lower_case, n=1):
        return f"Did you mean '{by_lower_case[close[0]]}'?"
    return f"The choices are: {some(by_lower_case.values(), 20) or 'none'}."
