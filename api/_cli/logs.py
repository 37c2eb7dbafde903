"""A worker process's log."""

from __future__ import annotations

import logging

LEVELS = ("debug", "info", "warning", "error")


class _Formatter(logging.Formatter):
    """Names the task on every record, since the workers of a cluster often share one stderr."""

    def __init__(self, task: str) -> None:
        super().__init__()
        self._task = task

    def formatMessage(self, record: logging.LogRecord) -> str:
        message = record.message.removeprefix(f"{self._task}: ")
        return f"{self.formatTime(record)} {record.levelname} {self._task}: {message}"


def log_to_stderr(task: str, level: str) -> None:
    """Covers the `farhand` logger and those below it. The root logger is left to plugins and users' code.

    A second call changes the name on the records.
    """
    logger = logging.getLogger("farhand")
    handler = next((x for x in logger.handlers if isinstance(x.formatter, _Formatter)), logging.StreamHandler())
    handler.setFormatter(_Formatter(task))
    logger.addHandler(handler)
    logger.setLevel(level.upper())
    logger.propagate = False
