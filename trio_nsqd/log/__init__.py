"""Where messages are kept: the journal that all topics share, and each log's tail and segments."""
