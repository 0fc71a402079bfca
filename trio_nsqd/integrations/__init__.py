"""Other programs: nsqlookupd, auth servers, statsd, Prometheus and systemd."""
