"""Log lines: nsqd's text form or JSON, with levels that journald understands."""

import json
import logging
import os
import sys
from datetime import UTC, datetime

logger = logging.getLogger("trio_nsqd")

_LEVELS = {"debug": 10, "info": 20, "warn": 30, "error": 40, "fatal": 50}
_NAMES = {number: name for name, number in _LEVELS.items()}
_SYSLOG_PRIORITIES = {"debug": 7, "info": 6, "warn": 4, "error": 3, "fatal": 2}


def printable(text: str) -> str:
    """Escape whatever could forge a line or steer a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


class Formatter(logging.Formatter):
    def __init__(self, form: str, prefix: str, journal: bool) -> None:
        super().__init__()
        self._form, self._prefix, self._journal = form, prefix, journal

    def format(self, record: logging.LogRecord) -> str:
        level = _NAMES.get(record.levelno, "info")
        message = record.getMessage()
        trace = self.formatException(record.exc_info) if record.exc_info else ""
        if self._form == "json":
            time = datetime.fromtimestamp(record.created, UTC).isoformat()
            fields = {"time": time, "level": level, "message": message}
            lines = [json.dumps(fields | {"traceback": trace} if trace else fields)]
        else:
            if not self._journal:  # which has its own time and level
                time = f"{datetime.fromtimestamp(record.created):%Y/%m/%d %H:%M:%S.%f}"
                message = f"{self._prefix}{time} {'WARNING' if level == 'warn' else level.upper()}: {message}"
            lines = [printable(message), *(f"    {printable(line)}" for line in trace.splitlines())]
        priority = f"<{_SYSLOG_PRIORITIES[level]}>" if self._journal else ""
        return "\n".join(priority + line for line in lines)


def set_level(level: str) -> None:
    logger.setLevel(_LEVELS[level])


def log_to_stderr(level: str = "info", form: str = "text", prefix: str = "") -> None:
    stderr = os.fstat(sys.stderr.fileno())
    journal = os.environ.get("JOURNAL_STREAM") == f"{stderr.st_dev}:{stderr.st_ino}"
    handler = logging.StreamHandler()
    handler.setFormatter(Formatter(form, prefix, journal))
    logger.handlers = [handler]
    set_level(level)
