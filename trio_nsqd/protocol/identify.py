"""IDENTIFY: what a client may ask for, and what it is granted."""

import attrs
import msgspec

from trio_nsqd.protocol.errors import ClientError
from trio_nsqd.protocol.json import decode_like_go

_LONGEST_TEXT = 1024  # these are kept for the connection's life and repeated in every /stats


@attrs.frozen
class Identify:
    """Times are milliseconds. 0 asks for the default, and -1 turns a thing off."""

    client_id: str = ""
    hostname: str = ""
    user_agent: str = ""
    topology_region: str = ""
    topology_zone: str = ""
    feature_negotiation: bool = False
    tls_v1: bool = False
    snappy: bool = False
    deflate: bool = False
    deflate_level: int = 0
    heartbeat_interval: int = 0
    output_buffer_size: int = 0
    output_buffer_timeout: int = 0
    msg_timeout: int = 0
    sample_rate: int = 0
    watch_only: bool = False  # our own: an ephemeral channel that leaves the topic's backlog where it is
    keep_open_on_refusal: bool = False  # our own: a publish to a full topic gets its error, and the connection lives
    keys: bool = False  # our own: the commands KPUB, KMPUB and CANCEL

    def check(self, field: str, low: float, high: float, *, may_disable: bool = False) -> None:
        value = getattr(self, field)
        if not (value == 0 or low <= value <= high or (may_disable and value == -1)):
            raise ClientError("E_BAD_BODY", f"IDENTIFY {field.replace('_', ' ')} ({value}) is invalid")


def parse_identify(body: bytes) -> Identify:
    try:
        request = decode_like_go(body, Identify)
    except msgspec.MsgspecError:
        raise ClientError("E_BAD_BODY", "IDENTIFY failed to decode JSON body") from None
    for name, value in attrs.asdict(request).items():
        if isinstance(value, str) and len(value) > _LONGEST_TEXT:
            raise ClientError("E_BAD_BODY", f"IDENTIFY {name} longer than {_LONGEST_TEXT} characters")
    return request
