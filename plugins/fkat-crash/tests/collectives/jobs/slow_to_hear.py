"""A plugin that hears of an exception first, and keeps the others waiting."""

import time

from fkat_core import hookimpl


@hookimpl(tryfirst=True)
def on_crash(crash):
    if crash.cause == "exception":
        time.sleep(1)
