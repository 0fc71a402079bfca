"""Real client libraries against a real process, each in a process of its own."""

import subprocess
import sys

import pytest

BODIES = """
import random, ssl, sys
port, modes = int(sys.argv[1]), sys.argv[2].split("+")
options = {mode: True for mode in modes if mode in ("snappy", "deflate", "tls_v1")}
options |= {"tls_options": {"cert_reqs": ssl.CERT_NONE}} if "tls_v1" in modes else {}
options |= {"auth_secret": "s3cret"} if "auth" in modes else {}
singles = [b"%d" % number for number in range(20)] + [random.randbytes(200_000), bytes(200_000)]
batch, deferred = [b"\\0\\n\\xff", b"two"], b"deferred"
left = {*singles, *batch, deferred}

def handle(message):
    message.touch()
    if message.attempts == 1:
        requeue(message)
    else:
        left.remove(message.body)
        message.finish()
"""

PYNSQ = """
import nsq, tornado.ioloop
loop, address = tornado.ioloop.IOLoop.current(), f"127.0.0.1:{port}"
requeue = lambda message: message.requeue(delay=0, backoff=False)

def on_message(message):
    message.enable_async()
    handle(message)
    if not left:
        loop.call_later(0.05, loop.stop)

def start():
    if not writer.conns:
        return loop.call_later(0.02, start)
    for body in singles:
        writer.pub("t", body)
    writer.mpub("t", batch)
    writer.dpub("t", 20, deferred)

writer = nsq.Writer([address], **options)
reader = nsq.Reader("t", "c", message_handler=on_message, nsqd_tcp_addresses=[address], max_in_flight=9, **options)
loop.add_callback(start)
loop.start()
"""

GNSQ = """
import gevent, gnsq
options |= {"auth_secret": b"s3cret"} if "auth" in modes else {}
requeue = lambda message: message.requeue(0, backoff=False)

producer = gnsq.NsqdTCPClient("127.0.0.1", port, **options)
producer.connect()
producer.identify()
for body in singles:
    producer.publish("t", body)
producer.multipublish("t", batch)
producer.publish("t", deferred, defer=20)

def on_message(consumer, message):
    message.enable_async()
    handle(message)
    if not left:
        gevent.spawn_later(0.05, consumer.close)

gnsq.Consumer("t", "c", [f"127.0.0.1:{port}"], message_handler=on_message, max_in_flight=9, **options).start()
"""


@pytest.mark.parametrize("modes", ["plain", "snappy", "deflate", "tls_v1+snappy", "tls_v1+deflate+auth"])
@pytest.mark.parametrize("library", ["pynsq", "gnsq"])
def test_publishes_and_consumes(spawn, certificates, auth_server, library, modes):
    if library == "pynsq" and modes != "plain" and sys.version_info >= (3, 12):
        pytest.skip("pynsq's upgrades need tornado 6.0, which needs Python 3.11")
    daemon = spawn(*certificates.flags, *[f"--auth-http-address={auth_server.address}"] * ("auth" in modes))
    script = BODIES + {"pynsq": PYNSQ, "gnsq": GNSQ}[library]
    subprocess.run(
        [sys.executable, "-W", "ignore", "-c", script, daemon.tcp.split(":")[1], modes], check=True, timeout=30
    )
    channel = daemon.channel()
    assert (channel["finish_count"], channel["requeue_count"], channel["depth"]) == (25, 25, 0)
