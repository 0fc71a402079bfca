"""A client for trio-nsqd and NSQ's nsqd, on asyncio, Trio or plain threads."""

from trio_nsqd.client.blocking import BlockingProducer
from trio_nsqd.client.consumer import Consumer, open_consumer
from trio_nsqd.client.errors import Error, Invalid, OutcomeUnknown, Refused, TopicFull, Unavailable
from trio_nsqd.client.message import Message
from trio_nsqd.client.producer import Producer, open_producer
from trio_nsqd.client.settings import ConnectionOptions
from trio_nsqd.protocol.keys import Cancellation

__all__ = [
    "BlockingProducer",
    "Cancellation",
    "ConnectionOptions",
    "Consumer",
    "Error",
    "Invalid",
    "Message",
    "OutcomeUnknown",
    "Producer",
    "Refused",
    "TopicFull",
    "Unavailable",
    "open_consumer",
    "open_producer",
]
