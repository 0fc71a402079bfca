"""Our version, and the one we report to NSQ's tools."""

VERSION = "0.2.0"
NSQ_RELEASE = "1.3.0"  # of the nsqd that we stand in for

# nsqadmin flags any node whose semantic version differs from its peers'; build metadata does not count.
NSQ_VERSION = f"{NSQ_RELEASE}+trio.{VERSION}"
