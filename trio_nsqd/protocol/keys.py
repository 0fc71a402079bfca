"""The key that a publish may carry, and the replies that only keys bring."""

import msgspec

LONGEST = 128  # bytes
RULE = f"1 to {LONGEST} bytes of UTF-8 text"
REPEAT = b"OK REPEAT"

_UNDECODED = "\N{REPLACEMENT CHARACTER}"  # what a decoder leaves of any bad bytes, so two keys could become one


def encode(text: str) -> bytes:
    """Raises ValueError if it is no key."""
    key = text.encode(errors="surrogatepass")
    if not is_valid(key):
        raise ValueError(f"expected {RULE}")
    return key


def is_valid(key: bytes) -> bool:
    return 0 < len(key) <= LONGEST and (key.isascii() or _UNDECODED not in key.decode(errors="replace"))


class Cancellation(msgspec.Struct, frozen=True):
    """What a cancel did."""

    found: bool  # whether the topic remembered the key
    dropped: int = 0  # messages, counted in each channel, or once while the topic had yet to hand them off
    too_late: int = 0  # channels in which any of the publish was in flight or finished
