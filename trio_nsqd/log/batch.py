"""A batch is what the journal holds of one log: at most a block of messages that were committed together."""

import msgspec

BATCHES_AT_ONCE = 128  # to frame or pack more would stall the event loop


class Batch(msgspec.Struct, array_like=True, gc=False):
    """It is stored as MessagePack, so the order of these fields is part of the format."""

    topic: int
    name: str  # the topic's, so that a publish need not wait for a new topic's checkpoint
    first: int
    first_id: int
    bytes_before: int
    timestamp: int
    sizes: list[int]
    dues: list[int]
    frames: bytes
    keys: bytes | None = None  # records of model/keys.py, for its messages or those of later batches in its commit

    @property
    def end(self) -> int:
        return self.first + len(self.sizes)
