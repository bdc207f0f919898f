"""A Pushgateway's URL, as people write it."""

import re
from urllib.parse import quote, unquote, urlsplit

from fkat_core import redact

_PARTS = re.compile(r"(?:(?P<scheme>[a-zA-Z][\w+.-]*)://)?(?:(?P<credentials>.*)@)?(?P<place>.*)", re.DOTALL)


def gateway_url(value: object) -> str:
    """Normalise the URL. It gets a scheme, and its credentials are escaped so that the core sees them as a secret."""
    text = str(value)
    parts = _PARTS.fullmatch(text)
    assert parts
    scheme = (parts["scheme"] or "http").lower()
    user_and_password = (parts["credentials"] or "").split(":", 1)
    credentials = ":".join(quote(unquote(part), safe="") for part in user_and_password)
    place = parts["place"].rstrip("/").removesuffix("/metrics")
    url = f"{scheme}://{credentials}@{place}" if credentials else f"{scheme}://{place}"
    # The core's error quotes the text. If that would show the credentials, the plugin complains at its start.
    if not credentials or parts["credentials"] not in redact(text):
        check(url)
    return url


def check(url: str) -> None:
    """Raise ValueError unless this is a valid gateway address. The error quotes no part of the URL."""
    try:
        parts = urlsplit(url)
        is_sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_sound = False
    if not is_sound or re.search(r"[^!-~]|[?#]", url):
        raise ValueError("expected a Pushgateway's address, such as http://pushgateway:9091")
    if "/metrics/job" in parts.path:
        raise ValueError("leave out /metrics/job and what follows. The job's name is set by FKAT_PROMETHEUS_JOB")
