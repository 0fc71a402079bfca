import random

import pytest

from trio_nsqd.net.stack import Stack, compression_layer


def stack_of(names):
    stack = Stack()
    for name in names:
        stack.add(compression_layer(name, 6))
    return stack


@pytest.mark.parametrize("names", [[], ["snappy"], ["deflate"], ["snappy", "deflate"]])
def test_what_one_stack_encodes_another_reads_however_it_is_split(names):
    sender, receiver = stack_of(names), stack_of(names)
    text = random.Random(1).randbytes(70_000) + bytes(600_000)
    encoded, decoded = bytes(sender.encode(text)), b""
    for at in range(0, len(encoded), 997):
        receiver.feed(encoded[at : at + 997])
        while (data := receiver.read()) is not None:
            assert data
            decoded += data
    assert decoded == text


@pytest.mark.parametrize("names", [["snappy"], ["deflate"], ["snappy", "deflate"]])
def test_input_that_makes_no_sense_ends_the_stream(names):
    stack = stack_of(names)
    stack.feed(b"\x07" * 100)
    assert stack.read() == b""
