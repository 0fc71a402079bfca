"""A channel as a state machine. It does no I/O, knows neither Trio nor its topic, and is told the time."""
