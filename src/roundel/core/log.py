"""Lines on stderr, in the form that the engine gives its warnings."""

import sys
import time

from roundel.core.settings import LOG_LEVELS, Settings


def log(settings: Settings, message: str, shown_up_to: str = "WARNING") -> None:
    if LOG_LEVELS.index(settings.log_level) <= LOG_LEVELS.index(shown_up_to) and sys.stderr:
        stamp = "" if settings.log_hides_time else time.strftime("[%F %T] ")
        sys.stderr.write(f"{stamp}roundel: {message}\n")
        sys.stderr.flush()
