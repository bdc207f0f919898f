"""Tracking URIs: their one spelling, and their credentials."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from fkat_core import redact
from fkat_core.toolkit import launch_folder

# As a password may hold a raw "/" or "@", it runs up to the last "@".
_USER_INFO = re.compile(r"(?<=://)(?:[^/:@]*:(?!\d+/).*|[^/]*)@")


def from_settings(value: object) -> str:
    return absolute(value, launch_folder())


def absolute(value: object, base: str | Path = os.curdir) -> str:
    """Resolved at once, as the script may change its directory, and `fkat sync` may be run from another."""
    uri = str(value)
    if re.fullmatch(r"(.*@)?[\w.-]+:\d+(/.*)?", uri) and "://" not in uri:
        raise ValueError("a server's address begins with http:// or https://")
    if local := re.fullmatch(r"(sqlite:///|file:(?!//))(.+)", uri):
        return local[1] + _resolved(local[2], base)
    if re.match(r"https?://", uri, re.IGNORECASE):
        return uri[:5].lower() + uri[5:].rstrip("/")
    return uri if ":" in uri or uri.startswith("databricks") else _resolved(uri, base)


def _resolved(path: str, base: str | Path) -> str:
    return os.path.abspath(os.path.join(base, os.path.expanduser(path)))


def public(uri: str) -> str:
    """Without credentials, so fit for the run folder."""
    uri = _USER_INFO.sub("", uri, count=1)
    return uri if redact(uri) == uri else uri.partition("?")[0]


def credentials(uri: str) -> tuple[str, str] | None:
    if found := _USER_INFO.search(uri):
        user, _, password = found[0].removesuffix("@").partition(":")
        return unquote(user), unquote(password)
    return None
