"""Tracking URIs: their one spelling, and their credentials."""

import os
import re
from urllib.parse import unquote

from fkat_core import redact

# As a password may hold a raw "/" or "@", it runs up to the last "@".
_USER_INFO = re.compile(r"(?<=://)(?:[^/:@]*:(?!\d+/).*|[^/]*)@")


def absolute(value: object) -> str:
    """Resolved at once, as the script may change its directory, and `fkat sync` may be run from another."""
    uri = str(value)
    if re.fullmatch(r"(.*@)?[\w.-]+:\d+(/.*)?", uri) and "://" not in uri:
        raise ValueError("a server's address begins with http:// or https://")
    if local := re.fullmatch(r"(sqlite:///|file:(?!//))(.+)", uri):
        return local[1] + os.path.abspath(os.path.expanduser(local[2]))
    if re.match(r"https?://", uri, re.IGNORECASE):
        return uri[:5].lower() + uri[5:].rstrip("/")
    return uri if ":" in uri or uri.startswith("databricks") else os.path.abspath(os.path.expanduser(uri))


def public(uri: str) -> str:
    """Without credentials, so fit for the run folder."""
    uri = _USER_INFO.sub("", uri, count=1)
    return uri if redact(uri) == uri else uri.partition("?")[0]


def credentials(uri: str) -> tuple[str, str] | None:
    if found := _USER_INFO.search(uri):
        user, _, password = found[0].removesuffix("@").partition(":")
        return unquote(user), unquote(password)
    return None
