"""The servers that are compared, and how each is started for a workload."""

import json
import shutil
import sys
import tempfile
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import attrs
import trustme

from .servers import OURS, Daemon, Redis, nsq_program

# With nsqd's usual 250 ms, a consumer with room to spare mostly waits. At rest, the quick timer would only cost it CPU.
_FLUSH_SOON = "--output-buffer-timeout=5ms"


@attrs.frozen
class Peer:
    name: str
    title: str
    kind: str  # "trio-nsqd", "nsqd" or "redis"
    command: tuple

    def can_do(self, work):
        return self.kind != "redis" or work.redis

    @contextmanager
    def serving(self, work):
        with ExitStack() as stack:
            if self.kind == "redis":
                yield stack.enter_context(Redis(self.command, cloud_disk=work.cloud_disk))
                return
            ours = self.kind == "trio-nsqd"
            flags = [*work.flags, *(work.our_flags if ours else [] if work.at_rest else [_FLUSH_SOON])]
            if work.transport == "tls":
                flags += stack.enter_context(_certificate())
            if work.auth:
                flags += stack.enter_context(_auth_server()) + ["--http-trusted-cidr=127.0.0.1"] * ours
            yield stack.enter_context(Daemon(self.command, *flags, cloud_disk=work.cloud_disk))


NAMES = ("sync", "write", "nsqd", "redis", "strict")
USUAL = NAMES[:4]


def find(names, other=None):
    """Those of the named peers that are installed. `other` is a further trio-nsqd, which runs as ours does."""
    nsqd, redis = nsq_program("nsqd"), shutil.which("redis-server")
    durable = "--appendonly", "yes", "--appendfsync", "always", "--save", ""
    ours = [("sync", "defaults", ()), ("write", "`--ack=write`", ("--ack=write",))]
    peers = [Peer(name, f"trio-nsqd, {title}", "trio-nsqd", (*OURS, *flags)) for name, title, flags in ours]
    peers += [
        Peer("nsqd", "nsqd", "nsqd", (nsqd,)),
        Peer("strict", "nsqd, syncing each message", "nsqd", (nsqd, "--mem-queue-size=0", "--sync-every=1")),
        Peer("redis", "Redis", "redis", (redis, *durable)),
    ]
    peers = [peer for peer in peers if peer.name in names]
    if other:
        chosen = [entry for entry in ours if entry[0] in names]
        peers += [
            Peer(f"other-{name}", f"Other, {title}", "trio-nsqd", (other, *flags)) for name, title, flags in chosen
        ]
    for peer in peers:
        if not peer.command[0]:
            reason = "no redis-server on PATH" if peer.kind == "redis" else "no nsqd in $NSQ_BIN or on PATH"
            print(f"{peer.title} is skipped: there is {reason}", file=sys.stderr)
    return [peer for peer in peers if peer.command[0]]


@contextmanager
def _certificate():
    with tempfile.NamedTemporaryFile(suffix=".pem") as pem:
        trustme.CA().issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(pem.name)
        yield [f"--tls-cert={pem.name}", f"--tls-key={pem.name}"]


@contextmanager
def _auth_server():
    grant = {"topic": ".*", "channels": [".*"], "permissions": ["publish", "subscribe"]}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"ttl": 3600, "authorizations": [grant]}).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield [f"--auth-http-address=127.0.0.1:{server.server_port}"]
        server.shutdown()
