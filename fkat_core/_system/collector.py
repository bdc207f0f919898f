"""Keeps our own objects from setting off a garbage collection, whose cost grows with the job's heap."""

import contextlib
import gc
from collections.abc import Iterator

_MANY_OBJECTS = 200_003  # and no number that a job would choose


@contextlib.contextmanager
def collections_put_off() -> Iterator[None]:
    """Put off garbage collection during a block that makes thousands of objects, such as an import.

    Python collects the youngest objects after some hundreds of new ones, and the whole heap after about a hundred
    such rounds. This block counts as one round at most. The collector stays on, so a process that another thread
    forks meanwhile still has one.
    """
    usual = gc.get_threshold()[0]
    if not 0 < usual < _MANY_OBJECTS:
        yield
        return
    try:
        gc.set_threshold(_MANY_OBJECTS)
        yield
    finally:
        if gc.get_threshold()[0] == _MANY_OBJECTS:  # or the job has chosen another since
            gc.set_threshold(usual)
