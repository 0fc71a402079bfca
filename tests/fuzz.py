"""Properties of the code that reads outside bytes. Hypothesis runs them in CI, and `scripts/fuzz` at length."""

import random
import zlib

from trio_nsqd.log.records import header
from trio_nsqd.log.segment import Segment
from trio_nsqd.model.lanes import LANE_LENGTH
from trio_nsqd.model.run import Run
from trio_nsqd.net.deflate import Deflate
from trio_nsqd.net.snappy import Snappy
from trio_nsqd.protocol import frames
from trio_nsqd.protocol.bodies import Limits
from trio_nsqd.protocol.commands import Answer, Publish
from trio_nsqd.protocol.errors import ClientError
from trio_nsqd.protocol.parser import Parser

from .fake_disk import FakeDisk

LIMITS = Limits(message_size=100, body_size=300, defer_ms=10_000)


def pieces(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


def parse(chunks):
    """One tuple for each command, however they were grouped, and last any error's code."""
    parser, events = Parser(LIMITS), []
    try:
        for chunk in chunks:
            parser.feed(chunk)
            while command := parser.next():
                if isinstance(command, Publish):
                    bodies = list(map(bytes, command.bodies))
                    assert command.size == sum(map(len, bodies))
                    groups = [bodies] if command.verb == "MPUB" else [[body] for body in bodies]
                    assert command.replies == len(groups)
                    events += [(command.verb, command.topic, command.delay, group) for group in groups]
                elif isinstance(command, Answer):
                    events += [(command.verb, id, command.delay) for id in command.ids or [command.foreign_id]]
                else:
                    events.append((command.verb, command.params, command.body))
    except ClientError as error:
        events.append(error.code)
    return events


def parser_ignores_how_bytes_arrive(data, step):
    whole, split = parse([b"  V2" + data]), parse(pieces(b"  V2" + data, step))
    # An MPUB that is too large and also has a bad member may be refused for either.
    assert whole == split or (whole[:-1] == split[:-1] and {whole[-1], split[-1]} == {"E_BAD_BODY", "E_BAD_MESSAGE"})


def decode(layer, chunks):
    output = []
    for chunk in chunks:
        layer.feed(chunk)
        output += iter(layer.read, b"")
        if layer.ended:
            break
    assert all(len(part) < 1 << 20 for part in output)
    return b"".join(output)


def decompression_keeps_what_precedes_junk(name, sent, junk, step):
    make = {"snappy": Snappy, "deflate": lambda: Deflate(6)}[name]
    encoder = make()
    stream = b"".join(map(encoder.encode, filter(None, sent)))
    assert decode(make(), pieces(stream, step)) == b"".join(sent)
    assert decode(make(), pieces(stream, step) + pieces(junk, step)).startswith(b"".join(sent))


def deflate_agrees_with_zlib(data, step):
    try:
        expected = zlib.decompressobj(-15).decompress(data)
    except zlib.error:
        expected = None
    decoded = decode(Deflate(6), pieces(data, step))
    assert expected in (None, decoded)


def write_segment(batches, first=0):
    """A disk, a segment with a record for each batch, and each record's end in the file."""
    disk, segment, ends, size = FakeDisk(), Segment(1, first, 0, salt=0x9E3779B97F4A7C15), [], 0
    disk.put(segment.name, [header("t")])
    for bodies in batches:
        at, id = segment.end, 1 + segment.end - first
        data = frames.messages(bodies, sizes := [*map(len, bodies)], id, 5)
        run = Run(at, id, size, sizes, [7] * len(bodies) if first >= LANE_LENGTH else (), data)
        chunks, stops = segment.encode([run])
        disk.write(segment.name, segment.size, chunks)
        segment.grow([run], stops)
        segment.reach(run.end)
        ends += stops
        size += sum(sizes)
    segment.forget_marks()
    return disk, segment, ends


def damage_costs_only_the_damaged_records(batches, blots, cut, deferred):
    disk, segment, ends = write_segment(batches, LANE_LENGTH * deferred)
    file = disk.files[segment.name]
    original = bytes(file)
    for offset, blot in blots:
        at = offset % len(file)
        file[at : at + len(blot)] = blot[: len(file) - at]
    del file[len(file) - cut % len(file) :]
    spans = zip([len(header("t")), *ends], ends, strict=False)
    intact = [file[start:end] == original[start:end] for start, end in spans]
    expected = [body if whole else None for bodies, whole in zip(batches, intact, strict=True) for body in bodies]
    indexes = list(range(len(expected)))
    random.Random(cut).shuffle(indexes)
    for index in indexes[:40]:
        run = segment.read(disk, segment.first + index, 1000)
        assert run.first <= segment.first + index < run.end
        for position in range(run.first, run.end):
            body = bytes(run.frames(position, position + 1)[frames.HEAD_SIZE :]) if isinstance(run, Run) else None
            assert body == expected[position - segment.first]


def under_atheris(data):
    import atheris

    source = atheris.FuzzedDataProvider(data)
    target, step = source.ConsumeIntInRange(0, 4), source.ConsumeIntInRange(1, 64)
    if target == 0:
        parser_ignores_how_bytes_arrive(source.ConsumeBytes(len(data)), step)
    elif target == 1:
        deflate_agrees_with_zlib(source.ConsumeBytes(len(data)), step)
    elif target < 4:
        sent = [source.ConsumeBytes(source.ConsumeIntInRange(0, 40)) for _ in range(2)]
        decompression_keeps_what_precedes_junk(
            ("snappy", "deflate")[target - 2], sent, source.ConsumeBytes(len(data)), step
        )
    else:
        batches = [[b"x" * source.ConsumeIntInRange(1, 3000)] * (1 + number % 3) for number in range(step // 3 + 1)]
        blots = [(source.ConsumeUInt(2), source.ConsumeBytes(source.ConsumeIntInRange(1, 50))) for _ in range(3)]
        damage_costs_only_the_damaged_records(batches, blots, source.ConsumeUInt(1), source.ConsumeBool())
