"""An auth server on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit


def grant(topic=".*", channels=(".*",), permissions=("publish", "subscribe"), ttl=3600):
    rule = {"topic": topic, "channels": channels, "permissions": permissions}
    return {"ttl": ttl, "identity": "someone", "authorizations": [rule]}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(parse_qs(urlsplit(self.path).query, keep_blank_values=True))

    def do_POST(self):
        self.answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    def answer(self, fields):
        self.server.requests.append((self.command, urlsplit(self.path).path, fields))
        self.server.may_answer.wait()
        answer = self.server.answers.get(fields["secret"][0])
        self.send_response(200 if answer else 403)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


class AuthServer(ThreadingHTTPServer):
    def __init__(self, handler=Handler, tls=None):
        super().__init__(("127.0.0.1", 0), handler)
        self.socket = tls.wrap_socket(self.socket, server_side=True) if tls else self.socket
        self.address = f"127.0.0.1:{self.server_port}"
        self.answers, self.requests = {"s3cret": grant()}, []
        self.may_answer = threading.Event()
        self.may_answer.set()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def server_close(self):
        self.shutdown()
        super().server_close()
