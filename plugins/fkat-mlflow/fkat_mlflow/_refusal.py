"""What a server's refusal means: wait, try again, leave that item out, or give the run up."""

import re
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")

_LONGEST_WAIT = 3600.0
_BAD_CONTENT = (400, 413, 414, 415, 422)
# These come as a 400 too, from S3 or from MLflow's database, but are not about what was sent.
_MAY_PASS = re.compile(
    r"ExpiredToken|InvalidToken|TokenRefresh|RequestTimeout|Throttl|Deadlock|(Operational|Interface|Integrity)Error"
)
# The first message is about something that can still be restored. JSON may spell its quotes as escapes.
_DELETED = re.compile(r"must be in (the )?\S*active\S* (state|lifecycle)|\bRun (with id=\w+|\S+) not found")


class Refused(Exception):
    """The server has turned a request down. `retry_after` is the seconds for which it asks to be left alone."""

    def __init__(self, status: int, message: str, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after

    @property
    def is_permanent(self) -> bool:
        """Whether the server will never take this content, though it may take other content."""
        may_pass = self.retry_after or _MAY_PASS.search(str(self))
        return self.status in _BAD_CONTENT and not may_pass and not self.is_about_deletion

    @property
    def is_about_deletion(self) -> bool:
        """Whether the run or its experiment has been deleted."""
        return self.status in (400, 404) and _DELETED.search(str(self)) is not None

    @property
    def is_overload(self) -> bool:
        return bool(self.retry_after) or self.status in (408, 429) or self.status >= 500


def require_active(lifecycle_stage: str) -> None:
    """Raise Refused for a deleted experiment. The server itself would do so only on a write."""
    if lifecycle_stage == "deleted":
        raise Refused(400, "The experiment must be in the 'active' state.")


class RateLimit:
    """Keeps every request back for as long as a Retry-After header has asked."""

    def __init__(self) -> None:
        self._until = 0.0
        self._status = 0
        self._message = ""

    def check(self) -> None:
        seconds_left = self._until - time.monotonic()
        if seconds_left > 0:
            raise Refused(self._status, self._message, seconds_left)

    def refusal(self, status: int, message: str, retry_after: str | None) -> Refused:
        import urllib3

        try:
            seconds = min(urllib3.Retry().parse_retry_after(retry_after or "0"), _LONGEST_WAIT)
        except (urllib3.exceptions.InvalidHeader, ValueError, OverflowError):
            seconds = 0
        self._until = time.monotonic() + seconds
        self._status = status
        self._message = message
        return Refused(status, message, seconds)


def send_all(send: Callable[[Sequence[T]], object], items: Sequence[T], size: int) -> list[Refused]:
    """Send the items in requests of `size`, and return the permanent refusals of single items.

    A request that is refused for its content is halved and sent again, as the rest of it may be accepted.
    """
    refusals = []
    for start in range(0, len(items), size):
        part = items[start : start + size]
        try:
            send(part)
        except Refused as refusal:
            if not refusal.is_permanent:
                raise
            if len(part) == 1:
                refusals.append(refusal)
            else:
                refusals += send_all(send, part, (len(part) + 1) // 2)
    return refusals


def insist(function: Callable[[], object], patience: float) -> None:
    """Call `function`, and retry for up to `patience` seconds while the server is busy or away.

    This is for a run's last call, which the core makes only once.
    """
    give_up_at = time.monotonic() + patience
    while True:
        try:
            function()
        except (Refused, ConnectionError) as error:
            pause = max(getattr(error, "retry_after", 0), 0.5)
            if not getattr(error, "is_overload", True) or time.monotonic() + pause > give_up_at:
                raise
            time.sleep(pause)
        else:
            return
