"""Replaces and deletes groups at a Pushgateway."""

import base64
import contextlib
import http.client
import urllib.error
import urllib.request
from urllib.parse import unquote_to_bytes, urlsplit

from fkat_prometheus._exposition import to_text
from fkat_prometheus._series import Group

_TIMEOUT = 10.0
_TEMPORARY = (404, 408, 429)  # an ingress answers 404 while the gateway behind it is being replaced


class Refused(Exception):
    """The gateway has refused a request, and would refuse it again."""


def push(url: str, job: str, group: Group) -> None:
    parts = urlsplit(url)
    credentials, _, host = parts.netloc.rpartition("@")
    gateway = f"{parts.scheme}://{host}{parts.path}"
    labels = {"job": job, **group.labels}
    key = "".join(f"/{name}@base64/{_encoded(value)}" for name, value in labels.items())
    request = urllib.request.Request(
        f"{gateway}/metrics{key}",
        to_text(group.samples) or None,
        {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"},
        method="PUT" if group.samples else "DELETE",
    )
    if credentials:
        login = unquote_to_bytes(credentials if ":" in credentials else f"{credentials}:")
        request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(login).decode()}")
    try:
        urllib.request.urlopen(request, timeout=_TIMEOUT).close()
    except urllib.error.HTTPError as error:
        raise _failure(gateway, error) from None
    except (OSError, http.client.HTTPException) as error:
        raise OSError(f"no answer from {gateway}: {getattr(error, 'reason', error)}") from None


def _failure(gateway: str, answer: urllib.error.HTTPError) -> Exception:
    message = f"{gateway} answered {answer.code} {answer.reason}"
    # Only the gateway's own complaint about the samples is quoted, as a proxy's page may repeat the request.
    if answer.code == 400:
        with contextlib.suppress(OSError, http.client.HTTPException):
            message += f": {answer.read(200).decode(errors='replace').strip()}"
    if answer.code >= 500 or answer.code in _TEMPORARY:
        return OSError(message)
    return Refused(message)


def _encoded(value: str) -> str:
    """A label's value in base64, the only form in which any text gets through a URL's path and its proxies."""
    return base64.urlsafe_b64encode(value.encode()).decode()
