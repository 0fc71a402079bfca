"""What a client is told when its command fails."""


class ClientError(Exception):
    """Ends the connection, after an error frame. Only a failed FIN, REQ or TOUCH is milder than this."""

    def __init__(self, code: str, text: str = "") -> None:
        super().__init__(f"{code} {text}".strip())
        self.code = code


class BadAnswer(ClientError):
    """A FIN, REQ or TOUCH that makes no sense. Before SUB, that is the lesser mistake."""

    def __init__(self, verb: str, text: str) -> None:
        super().__init__("E_INVALID", text)
        self.verb = verb


def shown(text: bytes) -> str:
    """A client's bytes, made short and safe enough to quote back."""
    return ascii(text[:80].decode("latin-1"))[1:-1]
