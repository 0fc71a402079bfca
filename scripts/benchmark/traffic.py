"""What producers send. It is all built before the clock starts."""

import random
from functools import lru_cache

NUMBER_SIZE = 8  # each body starts with its number, in hex


def sized(data):
    return len(data).to_bytes(4) + data


@lru_cache(maxsize=1)
def _text():
    """JSON-like, so that it compresses about as real messages do."""
    rng = random.Random(1)
    words = ["".join(rng.choices("etaoinshrdlucmfw", k=rng.randint(3, 9))) for _ in range(300)]
    fields = (
        f'"{rng.choice(words[:25])}":'
        + (f'"{rng.choice(words)}",' if rng.random() < 0.6 else f"{rng.getrandbits(24)},")
        for _ in range(500_000)
    )
    return "".join(fields).encode()


def bodies(numbers, sizes):
    text, rng, (least, most) = _text(), random.Random(numbers.start), sizes
    for number in numbers:
        start, size = int(rng.random() * (len(text) - most)), least + int(rng.random() * (most - least + 1))
        yield b"%08x%b" % (number, text[start : start + size - NUMBER_SIZE])


def commands(verb, topic, numbers, sizes, batches=(1,), delay=0, secret=None):
    """A list of commands or HTTP requests. MPUBs take their message counts from `batches`, in turn."""
    topic, source = topic.encode(), list(bodies(numbers, sizes))
    groups, at = [], 0
    while at < len(source):
        count = batches[len(groups) % len(batches)]
        groups.append(source[at : at + count])
        at += count
    if verb == "MPUB":
        return [b"MPUB %b\n" % topic + sized(len(group).to_bytes(4) + b"".join(map(sized, group))) for group in groups]
    if verb in ("/pub", "/mpub"):
        head = b"POST %b?topic=%b HTTP/1.1\r\nHost: 127.0.0.1\r\nUser-Agent: bench\r\n" % (verb.encode(), topic)
        head += b"Authorization: Bearer %b\r\n" % secret if secret else b""
        return [head + b"Content-Length: %d\r\n\r\n%b" % (len(data), data) for data in map(b"\n".join, groups)]
    line = b"DPUB %b %d\n" % (topic, delay) if verb == "DPUB" else b"PUB %b\n" % topic
    return [line + sized(body) for body in source]
