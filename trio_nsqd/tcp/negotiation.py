"""What a connection's IDENTIFY commands have settled."""

from typing import Self

import attrs
import msgspec

from trio_nsqd.broker.turn import LONGEST_GATHERING
from trio_nsqd.channel.lease import ANYWHERE, REGION, ZONE
from trio_nsqd.options import Options
from trio_nsqd.protocol.errors import ClientError
from trio_nsqd.protocol.identify import Identify
from trio_nsqd.version import NSQ_VERSION, VERSION

DEFAULT_HEARTBEAT = 30.0
_DEFAULT_DEFLATE_LEVEL = 6


def _ms(seconds: float) -> int:
    return round(seconds * 1000)


@attrs.frozen
class Terms:
    """`request` is the latest. A later one that leaves a setting at 0 keeps what an earlier one asked for."""

    request: Identify
    msg_timeout: float
    output_buffer_timeout: int
    output_buffer_size: int = 16 << 10
    heartbeat: float = DEFAULT_HEARTBEAT  # 0 is off
    nearness: int = ANYWHERE

    @property
    def buffered(self) -> bool:
        """Whether the client can wait for as long as deliveries may gather."""
        return self.output_buffer_timeout >= _ms(LONGEST_GATHERING)

    @classmethod
    def default(cls, options: Options, host: str) -> Self:
        return cls(Identify(client_id=host, hostname=host), options.msg_timeout, _ms(options.output_buffer_timeout))

    def revised(self, request: Identify, options: Options) -> "Terms":
        request.check("heartbeat_interval", 1000, _ms(options.max_heartbeat_interval), may_disable=True)
        timeouts = _ms(options.min_output_buffer_timeout), _ms(options.max_output_buffer_timeout)
        request.check("output_buffer_timeout", *timeouts, may_disable=True)
        request.check("output_buffer_size", 64, options.max_output_buffer_size, may_disable=True)
        request.check("sample_rate", 0, 99)
        request.check("msg_timeout", 1000, _ms(options.max_msg_timeout))
        unbuffered = -1 in (request.output_buffer_size, request.output_buffer_timeout)
        return Terms(
            request,
            msg_timeout=request.msg_timeout / 1000 or self.msg_timeout,
            output_buffer_timeout=0 if unbuffered else request.output_buffer_timeout or self.output_buffer_timeout,
            output_buffer_size=abs(request.output_buffer_size) or self.output_buffer_size,
            heartbeat=max(request.heartbeat_interval / 1000 or self.heartbeat, 0),
            nearness=_nearness(request, options),
        )


def _nearness(request: Identify, options: Options) -> int:
    if "topology-aware-consumption" not in options.enable_experiment:
        return ANYWHERE
    if request.topology_zone == options.topology_zone:
        return ZONE
    return REGION if request.topology_region == options.topology_region else ANYWHERE


@attrs.frozen
class Upgrades:
    tls: bool
    compression: str
    deflate_level: int

    @classmethod
    def granted(cls, request: Identify, options: Options, have_certificate: bool) -> Self:
        """A feature that the server lacks is declined, which is no error."""
        deflate, snappy = request.deflate and options.deflate, request.snappy and options.snappy
        if deflate and snappy:
            raise ClientError("E_IDENTIFY_FAILED", "cannot enable both deflate and snappy compression")
        level = request.deflate_level if deflate and request.deflate_level > 0 else _DEFAULT_DEFLATE_LEVEL
        compression = "deflate" if deflate else "snappy" if snappy else ""
        return cls(request.tls_v1 and have_certificate, compression, min(level, options.max_deflate_level))


def identify_reply(terms: Terms, upgrades: Upgrades, options: Options) -> bytes:
    return msgspec.json.encode(
        {
            "max_rdy_count": options.max_rdy_count,
            "version": NSQ_VERSION,
            "max_msg_timeout": _ms(options.max_msg_timeout),
            "msg_timeout": _ms(terms.msg_timeout),
            "tls_v1": upgrades.tls,
            "deflate": upgrades.compression == "deflate",
            "deflate_level": upgrades.deflate_level,
            "max_deflate_level": options.max_deflate_level,
            "snappy": upgrades.compression == "snappy",
            "sample_rate": terms.request.sample_rate,
            "auth_required": bool(options.auth_http_addresses),
            "output_buffer_size": terms.output_buffer_size,
            "output_buffer_timeout": terms.output_buffer_timeout,
            "topology_region": options.topology_region,
            "topology_zone": options.topology_zone,
            "trio_nsqd_version": VERSION,
            "max_msg_size": options.max_msg_size,
            "max_body_size": options.max_body_size,
            "keep_open_on_refusal": terms.request.keep_open_on_refusal,
            **({"keys": True} if terms.request.keys else {}),
        }
    )
