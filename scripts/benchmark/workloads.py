"""The shapes of traffic, in the tables that show them."""

import attrs


@attrs.frozen
class Workload:
    """Two that differ only in their title and figure are equal, and share their runs."""

    title: str = attrs.field(eq=False)
    figure: str = attrs.field(default="rate", eq=False)  # or "p99", or "cpu_share": the field of `Result` to show
    verb: str = "PUB"
    batches: tuple = (1,)  # one count of messages for each command, or three in turn
    producers: int = 2
    window: int = 1  # commands that each producer keeps unanswered
    topics: int = 1
    channels: int = 1
    consumers: int = 0  # on each channel. With none, the messages are read and checked afterwards
    ready: int = 2500
    sizes: tuple = (100, 300)
    backlog: int = 0  # first publish up to this many, and time only the consumers
    rate: int = 0  # publish this many a second
    load: float = 0  # publish at this share of the server's own top rate
    at_rest: bool = False  # after the warm-up, publish nothing
    transport: str = ""
    auth: bool = False
    requeue: bool = False
    delay_ms: int = 0
    cloud_disk: bool = False
    redis: bool = False  # Redis Streams can do the same work
    flags: tuple = ()
    our_flags: tuple = ()


def _mpub(*batches):
    return {"verb": "MPUB", "batches": batches}


_FLEET = {"topics": 32, "producers": 64, "channels": 2, "consumers": 1, "ready": 8}
_PIPELINED = {"producers": 4, "window": 64}
_THROUGH = {**_mpub(200), "consumers": 2}
_FEATURES = ("--max-attempts=5", "--ttl=1h", "--max-bytes=10GB", "--retain=1h")
_TRACKING = ("--e2e-processing-latency-percentile=0.5,0.99",)

_WAITING = {
    "fleet": Workload("Fleet: 32 topics, 64 waiting producers, 2 channels each, RDY 8", **_FLEET, redis=True),
    "workers": Workload(
        "Workers: 16 waiting producers, 16 consumers at RDY 1", producers=16, consumers=16, ready=1, redis=True
    ),
    "topics1": Workload("64 waiting producers on one topic", producers=64, redis=True),
    "topics64": Workload("64 waiting producers on 64 topics", producers=64, topics=64, redis=True),
    "topics1000": Workload("64 waiting producers on 1,000 topics", producers=64, topics=1000, redis=True),
    "lone": Workload("One waiting producer", producers=1, redis=True),
}
_CLOUD = {
    f"cloud-{name}": attrs.evolve(_WAITING[name], cloud_disk=True)
    for name in ("fleet", "topics1", "topics64", "topics1000")
}
_LIVE = {
    "http": Workload("HTTP /pub, 32 connections", verb="/pub", producers=32),
    "mpub10": Workload("MPUB of 10, to consumers", **_mpub(10), consumers=2),
    "mpub50": Workload("MPUB of 50 to 100 topics, to consumers", **_mpub(50), producers=100, topics=100, consumers=1),
    "mpub200": Workload("MPUB of 200, to consumers", **_THROUGH),
    "channels": Workload("Four channels at RDY 200", **_mpub(200), channels=4, consumers=1, ready=200),
    "large": Workload("64 kB bodies, to consumers", consumers=2, sizes=(65536, 65536)),
}
_BACKLOGS = {
    "mpub": Workload("MPUB of 200, no consumer", **_mpub(200)),
    "pipelined": Workload("Pipelined PUB, 4 producers with 64 outstanding, no consumer", **_PIPELINED),
    "drain": Workload("2 consumers drain a backlog", **_THROUGH, backlog=5_000_000),
    "rdy1": Workload("32 consumers drain at RDY 1", **_mpub(200), consumers=32, ready=1, backlog=200_000),
}
_LATENCY = {
    "latency": Workload("500 messages a second", "p99", producers=1, consumers=1, rate=500),
    "fleet-half": Workload("The fleet at half of each server's top rate", "p99", **_FLEET, load=0.5, redis=True),
    "fleet-full": attrs.evolve(_WAITING["fleet"], title="The fleet at each server's top rate", figure="p99"),
}
_IDLE = {"idle": Workload("The fleet, connected and silent", "cpu_share", **_FLEET, at_rest=True)}
_SHAPES = {
    "fleet-tls": Workload("The fleet, with TLS", **_FLEET, transport="tls"),
    "fleet-auth": Workload("The fleet, with auth", **_FLEET, auth=True),
    "odd": Workload("MPUB of 7, 61 and 1,013 in turn, to consumers", **_mpub(7, 61, 1013), consumers=2),
    "fanout": Workload(
        "8 waiting producers of 1 to 8 kB, 3 channels of 3 consumers at RDY 5",
        producers=8,
        sizes=(1024, 8192),
        channels=3,
        consumers=3,
        ready=5,
    ),
    "requeue": Workload("MPUB of 200, every message requeued once", **_THROUGH, requeue=True),
}
_MORE = {
    "tls": Workload("MPUB of 200 to consumers, with TLS", **_THROUGH, transport="tls"),
    "snappy": Workload("MPUB of 200 to consumers, with snappy", **_THROUGH, transport="snappy"),
    "deflate": Workload("MPUB of 200 to consumers, with deflate", **_THROUGH, transport="deflate"),
    "configured": Workload("The fleet, with dead letters, a TTL, a cap and retention", **_FLEET, our_flags=_FEATURES),
    "tracked": Workload("The fleet, with latency tracking", **_FLEET, flags=_TRACKING),
    "deferred": Workload("Pipelined DPUB of 50 ms, to consumers", verb="DPUB", delay_ms=50, consumers=2, **_PIPELINED),
    "pipelined-through": Workload("Pipelined PUB, to consumers", consumers=2, **_PIPELINED),
    "shared": Workload("MPUB of 200 to 16 consumers of one channel", **_mpub(200), consumers=16, ready=200),
    "kilobytes": Workload("MPUB of 20 bodies of 1 to 8 kB, to consumers", **_mpub(20), sizes=(1024, 8192), consumers=2),
    "rdy20": Workload("4 consumers drain at RDY 20", **_mpub(200), consumers=4, ready=20, backlog=1_000_000),
    "drain-singles": Workload("Drain a backlog of single PUBs", producers=1, consumers=2, backlog=1_000_000),
    "http-mpub": Workload("HTTP /mpub of 200", verb="/mpub", batches=(200,)),
    "http-auth": Workload("HTTP /pub, with auth (nsqd checks none)", verb="/pub", producers=32, auth=True),
}


@attrs.frozen
class Table:
    title: str
    rows: dict
    usual: bool = True  # it is part of a run that names no rows


TABLES = {
    "waiting": Table("Producers that wait for each OK", _WAITING),
    "cloud": Table("Producers that wait, on a cloud disk", _CLOUD),
    "live": Table("Batches, large bodies and HTTP", _LIVE),
    "backlogs": Table("Filling and draining a backlog", _BACKLOGS),
    "p99": Table("From publish to delivery, p99", _LATENCY),
    "rest": Table("CPU at rest", _IDLE),
    "shapes": Table("Other shapes", _SHAPES),
    "more": Table("More shapes", _MORE, usual=False),
}
