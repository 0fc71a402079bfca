"""Topic and channel names."""

import re

EPHEMERAL = "#ephemeral"
_NAME = re.compile(rf"[.a-zA-Z0-9_-]+(?:{EPHEMERAL})?")


def is_valid(name: str) -> bool:
    return len(name) <= 64 and _NAME.fullmatch(name) is not None


def is_ephemeral(name: str) -> bool:
    return name.endswith(EPHEMERAL)
