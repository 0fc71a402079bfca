"""Reading frames as a client does."""

import pytest

from trio_nsqd.protocol import frames
from trio_nsqd.protocol.replies import Failure, FrameReader, NotNsq

STREAM = frames.OK * 3 + frames.message(b"body", 10, 5) + frames.error("E_X why") + frames.message(bytes(99), 11, 6)


@pytest.mark.parametrize("step", [1, 7, 10, 20, 33, len(STREAM)])
def test_frames_are_the_same_however_they_are_split(step):
    reader, replies, deliveries = FrameReader(), [], []
    for at in range(0, len(STREAM), step):
        reader.feed(STREAM[at : at + step])
        new_replies, new_deliveries = reader.take()
        replies += new_replies
        deliveries += new_deliveries
    assert replies == [b"OK"] * 3 + [Failure("E_X why")] and replies[3].code == "E_X"
    assert deliveries == [(b"%016x" % 10, b"body", 1, 5), (b"%016x" % 11, bytes(99), 1, 6)]


@pytest.mark.parametrize("rest", [frames.OK, b"\xff\x06 compressed bytes, which are no frame at all"])
def test_what_follows_one_frame_can_be_handed_back(rest):
    reader = FrameReader()
    reader.feed(frames.OK + rest)
    assert reader.take(1) == ([b"OK"], []) and reader.take_unread() == rest


@pytest.mark.parametrize("data", [b"HTTP/1.1 400 Bad Request\r\n", bytes(8), frames.FRAME.pack(29, 2) + bytes(99)])
def test_what_is_not_a_frame_is_refused(data):
    reader = FrameReader()
    reader.feed(data)
    with pytest.raises(NotNsq):
        reader.take()
