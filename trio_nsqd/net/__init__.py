"""Sockets, and the TLS and compression that may be layered on any stream."""
