"""Commands as a client writes them. Names and bodies have been checked, and delays are seconds."""

import struct
from collections.abc import Mapping, Sequence

import msgspec

NOP = b"NOP\n"
CLS = b"CLS\n"

_size_field = struct.Struct(">I").pack


def identify(fields: Mapping[str, object]) -> bytes:
    body = msgspec.json.encode(fields)
    return b"IDENTIFY\n" + _size_field(len(body)) + body


def auth(secret: bytes) -> bytes:
    return b"AUTH\n" + _size_field(len(secret)) + secret


def pub(topic: str, body: bytes, delay: float) -> bytes:
    line = f"DPUB {topic} {round(delay * 1000)}\n" if delay else f"PUB {topic}\n"
    return line.encode() + _size_field(len(body)) + body


def mpub_size(count: int, size: int) -> int:
    """What `count` bodies, of `size` bytes together, weigh against the daemon's `--max-body-size`."""
    return 4 + 4 * count + size


def mpub(topic: str, bodies: Sequence[bytes]) -> bytes:
    return _batch(f"MPUB {topic}\n".encode(), bodies)


def _batch(head: bytes, bodies: Sequence[bytes]) -> bytes:
    """No bytecode runs per message: sizes and bodies are laid out by slice, and joined."""
    sizes = [*map(len, bodies)]
    head += _size_field(mpub_size(len(sizes), sum(sizes))) + _size_field(len(sizes))
    pieces = [head] * (1 + 2 * len(sizes))
    pieces[1::2], pieces[2::2] = map(_size_field, sizes), bodies
    return b"".join(pieces)


def keyed(topic: str, key: bytes, bodies: Sequence[bytes], delay: float) -> bytes:
    verb = "KPUB" if len(bodies) == 1 else "KMPUB"
    head = f"{verb} {topic} {round(delay * 1000)}\n".encode() + _size_field(len(key)) + key
    return head + _size_field(len(bodies[0])) + bodies[0] if len(bodies) == 1 else _batch(head, bodies)


def cancel(topic: str, key: bytes) -> bytes:
    return f"CANCEL {topic}\n".encode() + _size_field(len(key)) + key


def sub(topic: str, channel: str) -> bytes:
    return f"SUB {topic} {channel}\n".encode()


def rdy(count: int) -> bytes:
    return b"RDY %d\n" % count


def fin(id: bytes) -> bytes:
    return b"FIN %b\n" % id


def req(id: bytes, delay: float) -> bytes:
    return b"REQ %b %d\n" % (id, round(delay * 1000))


def touch(id: bytes) -> bytes:
    return b"TOUCH %b\n" % id
