"""Work on a data folder that is not being served: checking it, repairing it, and nsqd's own format."""
