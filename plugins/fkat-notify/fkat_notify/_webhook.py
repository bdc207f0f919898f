"""Posts a message. No error from here holds any part of the URL, nor has a cause that does."""

import base64
import contextlib
import email.utils
import http.client
import re
import ssl
import time
import urllib.error
import urllib.parse
import urllib.request

from fkat_core import Rejected
from fkat_notify._services import shaped_for

_LONGEST_PAUSE = 3600.0


class Unavailable(OSError):
    """The webhook is down or busy. The core tries again, but not within `retry_after` seconds."""

    def __init__(self, problem: str, retry_after: float = 0.0) -> None:
        super().__init__(problem)
        self.retry_after = retry_after


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Refuses redirects, which urllib would follow with a GET, and so lose the message."""

    def redirect_request(self, *arguments: object, **more: object) -> None:
        return None


def post(url: str, timeout: float, body: bytes) -> None:
    try:
        urllib.request.build_opener(_NoRedirects).open(_request(url, body), timeout=timeout).close()
    except urllib.error.HTTPError as answer:
        with answer:
            raise _refusal(answer, url) from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise Unavailable(f"the webhook cannot be reached: {_reason(error)}") from None


def _request(url: str, body: bytes) -> urllib.request.Request:
    parts = urllib.parse.urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    # Discord refuses urllib's own User-Agent.
    headers = {"Content-Type": "application/json", "User-Agent": "fkat-notify"}
    if login:
        encoded = base64.b64encode(urllib.parse.unquote_to_bytes(login)).decode()
        headers["Authorization"] = f"Basic {encoded}"
    without_login = parts._replace(netloc=host).geturl()
    return urllib.request.Request(without_login, shaped_for(url, body), headers)


def _refusal(answer: urllib.error.HTTPError, url: str) -> Exception:
    problem = f"the webhook answered {answer.code}"
    with contextlib.suppress(OSError, http.client.HTTPException):
        # Slack explains itself in one word, such as no_service. Other servers quote the path.
        word = answer.read(64).decode("latin-1")
        if re.fullmatch(r"[a-z_]{3,40}", word) and word not in url:
            problem += f" ({word})"
    if answer.code >= 500 or answer.code in (408, 429):
        return Unavailable(problem, _pause(answer.headers.get("Retry-After", "")))
    advice = "Give the URL that it redirects to." if answer.code < 400 else "Check its URL."
    return Rejected(f"{problem}. {advice}")


def _pause(header: str) -> float:
    if re.fullmatch(r"\d+(\.\d+)?", header.strip()):
        return min(float(header), _LONGEST_PAUSE)
    with contextlib.suppress(ValueError, OverflowError):
        seconds = email.utils.parsedate_to_datetime(header).timestamp() - time.time()
        return min(max(seconds, 0), _LONGEST_PAUSE)
    return 0


def _reason(error: Exception) -> str:
    cause = error.reason if isinstance(error, urllib.error.URLError) else error
    if isinstance(cause, ssl.SSLError):  # whose text names the host
        return str(getattr(cause, "reason", None) or type(cause).__name__)
    return getattr(cause, "strerror", None) or type(cause).__name__
