"""What a client can say. A run of like commands is one object, since the batch is the unit of work."""

from collections.abc import Sequence

import attrs

from trio_nsqd.protocol.frames import Bytes


@attrs.define
class Publish:
    """An MPUB, or a run of PUBs or DPUBs with the same topic and delay."""

    verb: str
    topic: str
    delay: float
    bodies: list[Bytes]
    size: int  # of the bodies together
    replies: int  # how many commands this stands for


@attrs.define
class Answer:
    """A run of FINs, or of REQs with the same delay, or a TOUCH."""

    verb: str
    ids: Sequence[int]
    delay: float = 0.0
    foreign_id: str = ""  # an ID of the right length that cannot be one of ours; `ids` is then empty


@attrs.define
class Command:
    """Any other."""

    verb: str
    params: list[bytes]
    body: bytes = b""
