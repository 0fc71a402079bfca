import pytest
from hypothesis import given
from hypothesis import strategies as st

from trio_nsqd.protocol import frames
from trio_nsqd.protocol.parser import MAX_LINE, Parser

from . import fuzz, wire
from .fuzz import parse, pieces

ID = b"0123456789abcdef"
NUMBER = 0x0123456789ABCDEF
GOOD = {
    wire.pub("t", b"a\nb"): [("PUB", "t", 0, [b"a\nb"])],
    wire.pub("t", b"1") + wire.pub("t", b"2") + wire.pub("u", b"3"): [
        ("PUB", "t", 0, [b"1"]),
        ("PUB", "t", 0, [b"2"]),
        ("PUB", "u", 0, [b"3"]),
    ],
    b"PUB t extra\r\n\0\0\0\1x": [("PUB", "t", 0, [b"x"])],
    wire.dpub("t", 1500, b"x"): [("DPUB", "t", 1.5, [b"x"])],
    wire.mpub("t", [b"1", b"x" * 100]): [("MPUB", "t", 0, [b"1", b"x" * 100])],
    b"FIN %b\nFIN %b\r\nFIN %b more\n" % (ID, ID, ID): [("FIN", NUMBER, 0)] * 3,
    b"FIN %b\n" % ID.upper(): [("FIN", ID.upper().decode(), 0)],
    b"REQ %b 0\nREQ %b 0\nREQ %b 10\n" % (ID, ID, ID): [("REQ", NUMBER, 0)] * 2 + [("REQ", NUMBER, 0.01)],
    b"TOUCH %b\n" % ID: [("TOUCH", NUMBER, 0)],
    b"IDENTIFY\n\0\0\0\2{}": [("IDENTIFY", [], b"{}")],
    b"SUB t c\r\n": [("SUB", [b"t", b"c"], b"")],
    b"PUBLISH t\n": [("PUBLISH", [b"t"], b"")],
}
BAD = {
    b"PUB t\n\0\0\0\x65": "E_BAD_MESSAGE",
    b"PUB t\n\xff\xff\xff\xff": "E_BAD_MESSAGE",
    b"DPUB t 10001\n": "E_INVALID",
    b"DPUB t " + b"9" * 5000 + b"\n": "E_INVALID",
    b"MPUB t\n\0\0\0\1\0\0\0\4" + wire.sized(b"x" * 90) * 3 + b"\0\0\0\x5a": "E_BAD_BODY",  # a false size
    b"AUTH\n\x7f\0\0\0": "E_BAD_BODY",
    b"FIN 0123456789abcde\n": "E_INVALID",
    b"x" * MAX_LINE: "E_INVALID",
}


@pytest.mark.parametrize("data", [*GOOD, *BAD], ids=lambda data: repr(data[:30]))
def test_whole_bytewise_and_with_more_behind(data):
    expected = GOOD.get(data) or [BAD[data]]
    assert parse([b"  V2" + data]) == expected
    assert parse(pieces(b"  V2" + data, 1)) == expected
    assert parse([b"  V2" + data + b"NOP\nPU"]) == expected + [("NOP", [], b"")] * (data in GOOD)


@given(
    st.lists(st.sampled_from([*GOOD, *BAD][:-1]) | st.binary(max_size=12), max_size=8), st.integers(1, 40), st.data()
)
def test_any_bytes_parse_the_same_however_they_arrive(parts, step, draw):
    data = bytearray(b"".join(parts))
    if data:
        data[draw.draw(st.integers(0, len(data) - 1))] = draw.draw(st.integers(0, 255))
    fuzz.parser_ignores_how_bytes_arrive(bytes(data), step)


def test_unread_bytes_are_handed_back():
    parser = Parser(fuzz.LIMITS)
    parser.feed(b"  V2IDENTIFY\n\0\0\0\2{}PUB t\n")
    assert parser.next().verb == "IDENTIFY"
    assert parser.take_unread() == b"PUB t\n"
    assert parser.next() is None


@given(st.lists(st.binary(min_size=1, max_size=9), min_size=1, max_size=30), st.integers(4080, 4100))
def test_frames_across_a_page_of_ids(bodies, first):
    data = frames.messages(bodies, [*map(len, bodies)], first, 123)
    assert wire.take_frames(bytearray(data)) == [
        wire.Message(123, 1, b"%016x" % id, body) for id, body in enumerate(bodies, first)
    ]
    assert data == b"".join(frames.message(body, id, 123) for id, body in enumerate(bodies, first))
