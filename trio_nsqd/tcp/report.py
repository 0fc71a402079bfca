"""A connection as /stats shows it."""

from msgspec import UNSET

from trio_nsqd.channel.lease import ANYWHERE, REGION, ZONE
from trio_nsqd.integrations.auth import Grant
from trio_nsqd.model.statistics import ClientStatistics, PubCount
from trio_nsqd.net.listeners import Peer
from trio_nsqd.net.wire import Wire
from trio_nsqd.protocol.identify import Identify
from trio_nsqd.tcp.subscription import Subscription

_NEW, _SUBSCRIBED, _CLOSING = 0, 3, 4  # nsqd's numbers


def client_statistics(
    request: Identify,
    peer: Peer,
    wire: Wire,
    connected_at: int,
    subscription: Subscription | None,
    grant: Grant | None,
    pub_counts: dict[str, int],
) -> ClientStatistics:
    consumer, tls = subscription and subscription.consumer, wire.tls
    delivered = {consumer.nearness: consumer.message_count} if consumer and consumer.message_count else {}
    return ClientStatistics(
        client_id=request.client_id,
        hostname=request.hostname,
        remote_address=str(peer),
        state=_NEW if not subscription else _CLOSING if subscription.closing else _SUBSCRIBED,
        ready_count=consumer.ready_count if consumer else 0,
        in_flight_count=len(consumer.in_flight) if consumer else 0,
        message_count=consumer.message_count if consumer else 0,
        zone_local_msg_count=delivered.get(ZONE, UNSET),
        region_local_msg_count=delivered.get(REGION, UNSET),
        global_msg_count=delivered.get(ANYWHERE, UNSET),
        finish_count=consumer.finish_count if consumer else 0,
        requeue_count=consumer.requeue_count if consumer else 0,
        connect_ts=connected_at,
        sample_rate=request.sample_rate,
        deflate=wire.compression == "deflate",
        snappy=wire.compression == "snappy",
        user_agent=request.user_agent,
        authed=bool(grant) or UNSET,
        auth_identity=(grant and grant.identity) or UNSET,
        auth_identity_url=(grant and grant.identity_url) or UNSET,
        topology_zone=request.topology_zone,
        topology_region=request.topology_region,
        pub_counts=[PubCount(name, count) for name, count in pub_counts.items()] or UNSET,
        tls=bool(tls),
        tls_cipher_suite=tls.cipher if tls else "",
        tls_version=tls.version if tls else "",
    )
