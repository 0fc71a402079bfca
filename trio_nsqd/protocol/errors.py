"""What a client is told when its command fails."""


class ClientError(Exception):
    """Ends the connection, after an error frame. Only a failed FIN, REQ or TOUCH is milder than this."""

    def __init__(self, code: str, text: str = "") -> None:
        super().__init__(f"{code} {text}".strip())
        self.code = code


def shown(text: bytes) -> str:
    """A client's bytes, made short and safe enough to quote back."""
    return ascii(text[:80].decode("latin-1"))[1:-1]
