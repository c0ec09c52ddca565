"""Writes a service's log to standard error, as text or as JSON lines. In JSON, a record's `extra` becomes fields."""

import json
import logging
import sys
import threading
from datetime import UTC, datetime
from typing import Any

from rolltap.serving.monitoring.config import MonitoringConfig
from rolltap.serving.monitoring.tracebacks import safe_summary, safe_traceback

log = logging.getLogger(__name__)

_BUILT_IN = {*vars(logging.makeLogRecord({})), "message", "asctime"}


class TextFormatter(logging.Formatter):
    def __init__(self, service: str) -> None:
        super().__init__()
        self._service = service

    def format(self, record: logging.LogRecord) -> str:
        line = f"{self.formatTime(record)} {self._service} {record.levelname} {_message(record)}"
        return f"{line}\n{safe_traceback(failure)}" if (failure := _failure(record)) else line


class JsonFormatter(logging.Formatter):
    def __init__(self, service: str) -> None:
        super().__init__()
        self._service = service

    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "service": self._service,
            "logger": record.name,
            "message": _message(record),
        }
        line |= {name: value for name, value in vars(record).items() if name not in _BUILT_IN and value != ""}
        if failure := _failure(record):
            line["exception"] = safe_traceback(failure)
        return json.dumps(line, default=str)


def start_logging(service: str, config: MonitoringConfig) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter(service) if config.log_format == "json" else TextFormatter(service))
    logging.captureWarnings(config.log_format == "json")
    level = logging.getLevelNamesMapping()[config.log_level.upper()]
    # Libraries stay at warnings, since their debug lines hold headers and bodies.
    logging.basicConfig(handlers=[handler], level=max(level, logging.WARNING))
    logging.getLogger("rolltap").setLevel(level)
    # Python's default hooks would print each exception's message, which may quote a user's text.
    threading.excepthook = sys.unraisablehook = _log_uncaught


def _log_uncaught(event: Any) -> None:
    log.error("an exception was not caught", exc_info=event.exc_value)


def _failure(record: logging.LogRecord) -> BaseException | None:
    return record.exc_info[1] if record.exc_info else None


def _message(record: logging.LogRecord) -> str:
    """Returns a record's message. Exceptions in a library's message are reduced, as they may quote a request."""
    if record.name.partition(".")[0] == "rolltap":
        return record.getMessage()
    if _failure(record):
        return f"{record.name} reported a failure"
    if isinstance(record.args, tuple) and record.args:
        return str(record.msg) % tuple(safe_summary(a) if isinstance(a, BaseException) else a for a in record.args)
    return record.getMessage()
