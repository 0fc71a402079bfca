"""What a client can say. A run of like commands is one object, so that the work for each is done inside C calls."""

from collections.abc import Sequence

import msgspec

from trio_nsqd.protocol.frames import Bytes


class Publish(msgspec.Struct, gc=False):
    """An MPUB, or a run of PUBs or DPUBs with the same topic and delay. The keyed forms go by those verbs too."""

    verb: str
    topic: str
    delay: float
    bodies: list[Bytes]
    size: int  # of the bodies together
    replies: int  # how many commands this stands for
    keys: Sequence[bytes] = ()  # of each command, if they have keys


class Answer(msgspec.Struct, gc=False):
    """A run of FINs, of TOUCHes, or of REQs with the same delay."""

    verb: str
    ids: Sequence[int]
    delay: float = 0.0
    foreign_id: str = ""  # an ID of the right length that cannot be one of ours; `ids` is then empty


class Command(msgspec.Struct, gc=False):
    """Any other."""

    verb: str
    params: list[bytes]
    body: bytes = b""
