"""A service's log on standard error, as text or as JSON lines. What a call passes in `extra` becomes fields."""

import json
import logging
from datetime import UTC, datetime

from rolltap.serving.monitoring import MonitoringConfig

_BUILT_IN = {*vars(logging.makeLogRecord({})), "message", "asctime"}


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
            "message": record.getMessage(),
        }
        line |= {name: value for name, value in vars(record).items() if name not in _BUILT_IN and value != ""}
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def start_logging(service: str, config: MonitoringConfig) -> None:
    handler = logging.StreamHandler()
    if config.log_format == "json":
        handler.setFormatter(JsonFormatter(service))
        logging.captureWarnings(True)
    else:
        handler.setFormatter(logging.Formatter(f"%(asctime)s {service} %(levelname)s %(message)s"))
    level = logging.getLevelNamesMapping()[config.log_level.upper()]
    # Libraries stay at warnings, since their debug lines hold headers and bodies.
    logging.basicConfig(handlers=[handler], level=max(level, logging.WARNING))
    logging.getLogger("rolltap").setLevel(level)
