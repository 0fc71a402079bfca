"""The data folder: topic logs, the state database, and nsqd's own format. Nothing else touches it."""
