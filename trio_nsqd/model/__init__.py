"""The values that logs, channels and the state database all speak of. Nothing here does I/O."""
