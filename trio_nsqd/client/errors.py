"""How the client fails, and where it says so."""

import logging

from trio_nsqd.logger import printable
from trio_nsqd.protocol.replies import Failure

logger = logging.getLogger("trio_nsqd.client")


class Error(Exception):
    """Any failure of the client."""


class Refused(Error):
    """The request surely had no effect. A publish that raises this was not stored."""


class Invalid(Refused, ValueError):
    """A name, a body or an option is wrong, so trying again cannot help."""


class TopicFull(Refused):
    """The topic is at its `max_bytes` until its consumers catch up, or at its `max_keys` until some expire."""


class Unavailable(Refused):
    """No daemon could be reached, or none was able to serve."""


class OutcomeUnknown(Error):
    """A publish was sent but never answered, so it may or may not have been stored."""


def error_from(address: str, failure: Failure) -> Refused:
    """What an error frame means."""
    kind: type[Refused] = Refused
    if failure.code in ("E_PUB_FAILED", "E_MPUB_FAILED", "E_DPUB_FAILED", "E_SUB_FAILED", "E_CANCEL_FAILED"):
        kind = TopicFull if " failed TOPIC_FULL" in failure.text else Unavailable
    elif failure.code.startswith("E_BAD_"):
        kind = Invalid
    return kind(f"{address} said: {printable(failure.text)}")
