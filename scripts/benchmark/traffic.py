"""Message bodies, and the commands that scripted clients send."""

import random
from functools import cache

NUMBER_SIZE = 8  # each body starts with its number, in hex


def sized(data):
    return len(data).to_bytes(4) + data


@cache
def text():
    """JSON-like, so that it compresses about as real messages do."""
    rng = random.Random(1)
    words = ["".join(rng.choices("etaoinshrdlucmfw", k=rng.randint(3, 9))) for _ in range(300)]
    fields = (
        f'"{rng.choice(words[:25])}":'
        + (f'"{rng.choice(words)}",' if rng.random() < 0.6 else f"{rng.getrandbits(24)},")
        for _ in range(100_000)
    )
    return "".join(fields).encode()


def bodies(numbers, sizes):
    source, rng, (least, most) = text(), random.Random(numbers.start), sizes
    for number in numbers:
        start, size = int(rng.random() * (len(source) - most)), least + int(rng.random() * (most - least + 1))
        yield b"%08x%b" % (number, source[start : start + size - NUMBER_SIZE])


def pub(topic, body):
    return b"PUB %b\n" % topic.encode() + sized(body)


def dpub(topic, body, delay_ms):
    return b"DPUB %b %d\n" % (topic.encode(), delay_ms) + sized(body)


def mpub(topic, bodies):
    return b"MPUB %b\n" % topic.encode() + sized(len(bodies).to_bytes(4) + b"".join(map(sized, bodies)))


def mpubs(topic, count, sizes, batch):
    source = list(bodies(range(count), sizes))
    return [mpub(topic, source[at : at + batch]) for at in range(0, count, batch)]
