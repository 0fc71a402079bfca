"""How a command fails."""

from collections.abc import Callable
from typing import Any


class UsageError(Exception):
    """Exits with status 2."""


class ToolError(Exception):
    """Exits with status 1."""


def checked(what: str, text: str, parse: Callable[[str], Any]) -> Any:
    try:
        return parse(text)
    except ValueError as error:
        raise UsageError(f"invalid {what} {text!r}: {error}") from None
