"""Our version, and the one we report to NSQ's tools."""

VERSION = "0.1.0"

# nsqadmin flags any node whose semantic version differs from its peers'; build metadata does not count.
NSQ_VERSION = f"1.3.0+trio.{VERSION}"
