from hypothesis import given, settings
from hypothesis import strategies as st

from trio_nsqd.model.run import Gap

from . import fuzz, wire

BODY = st.sampled_from([1, 20, 300, 9000]).map(lambda size: b"x" * size)


@settings(max_examples=100)
@given(
    st.lists(st.lists(BODY, min_size=1, max_size=4), min_size=1, max_size=30),
    st.lists(st.tuples(st.integers(0, 1 << 20), st.binary(min_size=1, max_size=60) | st.just(bytes(5000))), max_size=4),
    st.sampled_from([0, 0, 1, 50, 20_000]),
    st.booleans(),
)
def test_damage_costs_only_the_damaged_records(batches, blots, cut, deferred):
    fuzz.damage_costs_only_the_damaged_records(batches, blots, cut, deferred)


def test_a_record_inside_a_body_never_passes():
    """Not even one of this very segment, salt and all: the checksum also covers where it lies."""
    disk, segment, ends = fuzz.write_segment([[b"a"], [b"forged"]])
    record = bytes(disk.files[segment.name][ends[0] :])
    disk, segment, ends = fuzz.write_segment([[b"a"], [record], [b"c"]])
    disk.files[segment.name][ends[0]] ^= 1
    gap = segment.read(disk, 1, 1000)
    assert (type(gap), gap.first, gap.end) == (Gap, 1, 2)


def test_single_records_are_joined_and_found_without_reading_the_file():
    disk, segment, _ = fuzz.write_segment([[body] for body in wire.numbered(20_000, 200)])
    read, sizes = disk.read, []
    disk.read = lambda name, offset, size, wait: sizes.append(size) or read(name, offset, size)
    run = segment.read(disk, 15_000, 30_000)
    assert run.first == 15_000 and run.end > 15_090
    assert sum(sizes) < segment.size / 10
