"""NSQ's wire protocol, with no I/O: bytes in, commands out; messages in, frames out."""
