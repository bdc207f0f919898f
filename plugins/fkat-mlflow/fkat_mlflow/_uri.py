"""Normalises tracking URIs, and separates their credentials from them."""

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
    """Normalise a URI. Paths are resolved now, as the script or `fkat sync` may have another directory later."""
    uri = str(value)
    if re.fullmatch(r"(.*@)?[\w.-]+:\d+(/.*)?", uri) and "://" not in uri:
        raise ValueError("a server's address begins with http:// or https://")
    local = re.fullmatch(r"(sqlite:///|file:(?!//))(.+)", uri)
    if local:
        scheme, path = local.groups()
        return scheme + _resolved(path, base)
    if re.match(r"https?://", uri, re.IGNORECASE):
        return uri[:5].lower() + uri[5:].rstrip("/")
    is_path = ":" not in uri and not uri.startswith("databricks")
    return _resolved(uri, base) if is_path else uri


def _resolved(path: str, base: str | Path) -> str:
    return os.path.abspath(os.path.join(base, os.path.expanduser(path)))


def public(uri: str) -> str:
    """The URI without credentials, and so fit for the run folder."""
    uri = _USER_INFO.sub("", uri, count=1)
    return uri if redact(uri) == uri else uri.partition("?")[0]


def credentials(uri: str) -> tuple[str, str] | None:
    found = _USER_INFO.search(uri)
    if not found:
        return None
    user, _, password = found[0].removesuffix("@").partition(":")
    return unquote(user), unquote(password)
