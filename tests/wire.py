"""Commands and frames, written out for the tests apart from the daemon's own code."""

import json
import struct

import attrs


def sized(data):
    return len(data).to_bytes(4) + data


def pub(topic, body):
    return f"PUB {topic}\n".encode() + sized(body)


def dpub(topic, ms, body):
    return f"DPUB {topic} {ms}\n".encode() + sized(body)


def mpub(topic, bodies):
    return f"MPUB {topic}\n".encode() + sized(len(bodies).to_bytes(4) + b"".join(map(sized, bodies)))


def kpub(topic, key, body, ms=0):
    return f"KPUB {topic} {ms}\n".encode() + sized(key) + sized(body)


def kmpub(topic, key, bodies, ms=0):
    return f"KMPUB {topic} {ms}\n".encode() + sized(key) + mpub(topic, bodies).partition(b"\n")[2]


def cancel(topic, key):
    return f"CANCEL {topic}\n".encode() + sized(key)


def identify(**fields):
    return b"IDENTIFY\n" + sized(json.dumps(fields).encode())


def fin(messages):
    return b"".join(b"FIN %b\n" % message.id for message in messages)


def req(messages, ms=0):
    return b"".join(b"REQ %b %d\n" % (message.id, ms) for message in messages)


def numbered(count, size=0, start=0):
    return [(b"%d." % number).ljust(size, b"x") for number in range(start, start + count)]


def bodies(messages):
    return [message.body for message in messages]


@attrs.frozen
class Message:
    timestamp: int
    attempts: int
    id: bytes
    body: bytes


class Error(str):
    @property
    def code(self):
        return self.split(" ")[0]


def take_frames(buffer):
    """Remove each whole frame from a bytearray. A response is a str."""
    frames, at = [], 0
    while len(buffer) >= at + 8 and len(buffer) >= (end := at + 4 + int.from_bytes(buffer[at : at + 4])):
        kind, data = buffer[at + 7], bytes(buffer[at + 8 : end])
        frames.append(
            Message(*struct.unpack(">qH16s", data[:26]), data[26:]) if kind == 2 else (str, Error)[kind](data.decode())
        )
        at = end
    del buffer[:at]
    return frames
