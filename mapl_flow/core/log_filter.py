"""Log records without secrets or escape codes, whichever handler they reach."""

import logging
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from mapl_flow.core.errors import harmless

OWN_LOGGERS = ("mapl_flow", "mapl_graphs", "mapl_trainers")

Factory = Callable[..., logging.LogRecord]


def clean_records(applies: Callable[[str], bool]) -> Factory:
    """Clean the records of some loggers, by name, and return the factory that was there before.

    A logger's filter would not see its children's records, and a handler's would miss the app's handlers.
    """
    before = logging.getLogRecordFactory()

    def make(*arguments: Any, **named: Any) -> logging.LogRecord:
        record = before(*arguments, **named)
        if record.name and applies(record.name):
            # A message that cannot be formatted is for its handler to report.
            with suppress(Exception):
                _clean(record)
        return record

    logging.setLogRecordFactory(make)
    return before


def _clean(record: logging.LogRecord) -> None:
    """A harmless record keeps its arguments and its exception, by which error trackers group it."""
    if record.exc_info and record.exc_info[1]:
        trace = "".join(traceback.format_exception(record.exc_info[1])).rstrip()
        if (clean := harmless(trace)) != trace:
            record.exc_info, record.exc_text = None, clean
    message = record.getMessage()
    if (clean := harmless(message)) != message:
        record.msg, record.args = clean, ()
