"""Reads the tags on a W&B run's page.

`wandb.Api` is avoided, as it may ask for a key on the terminal, and older versions' retries draw from the job's
`random` stream.
"""

import contextlib
import os
import time
from collections.abc import Mapping
from typing import Any

_QUERY = """query RunTags($entity: String!, $project: String!, $name: String!) {
  project(name: $project, entityName: $entity) { run(name: $name) { tags } }
}"""
_TIMEOUT = 10
_PAUSE_WHEN_BUSY = 30.0
_LONGEST_PAUSE = 3600.0


class TagList:
    """The tags of one run, as they were last read from the server."""

    def __init__(self, run: Any) -> None:
        self._run = run
        self._not_before = 0.0
        self.latest: list[str] = list(run.tags or ())

    def read(self) -> list[str]:
        """Fetch the tags. While a busy server asks to be left alone, this returns the last list at once."""
        if self._run.offline:
            self.latest = list(self._run.tags)
        elif time.monotonic() >= self._not_before:
            self.latest = self._fetch()
        return self.latest

    def _fetch(self) -> list[str]:
        import requests

        run = self._run
        settings = run.settings
        url = f"{settings.base_url}/graphql"
        _, stored_key = requests.utils.get_netrc_auth(url) or (None, None)
        key = settings.api_key or os.environ.get("WANDB_API_KEY") or stored_key
        if not key:
            import wandb  # which alone knows how to log in with an identity token

            path = f"{run.entity}/{run.project}/{run.id}"
            return list(wandb.Api(timeout=_TIMEOUT).run(path).tags)
        variables = {"entity": run.entity, "project": run.project, "name": run.id}
        proxies = {"http": settings.http_proxy, "https": settings.https_proxy}
        response = requests.post(
            url,
            json={"query": _QUERY, "variables": variables},
            auth=("api", key),
            headers=settings.x_extra_http_headers,
            proxies={scheme: proxy for scheme, proxy in proxies.items() if proxy},
            verify=not settings.insecure_disable_ssl,
            timeout=_TIMEOUT,
        )
        is_busy = response.status_code in (429, 503)
        if is_busy or response.headers.get("RateLimit-Remaining") == "0":
            self._not_before = time.monotonic() + min(_pause(response.headers), _LONGEST_PAUSE)
        if is_busy:
            return self.latest
        response.raise_for_status()
        return self._tags_in(response.json())

    def _tags_in(self, answer: Mapping[str, Any]) -> list[str]:
        data = answer.get("data") or {}
        project = data.get("project") or {}
        run = project.get("run")
        if run:
            return list(run["tags"] or ())
        errors = answer.get("errors")
        if errors:
            raise RuntimeError(f"W&B does not show the run's tags: {errors[0].get('message')}")
        return self.latest  # the server does not have the run yet, or it has been deleted


def _pause(headers: Mapping[str, str]) -> float:
    """The seconds that W&B asks for in `RateLimit-Reset`, or a gateway in front of it in `Retry-After`."""
    import urllib3

    pauses = []
    with contextlib.suppress(KeyError, ValueError):
        pauses.append(float(headers["RateLimit-Reset"]))
    with contextlib.suppress(KeyError, ValueError, OverflowError, urllib3.exceptions.InvalidHeader):
        pauses.append(urllib3.Retry().parse_retry_after(headers["Retry-After"]))
    return max((pause for pause in pauses if pause >= 0), default=_PAUSE_WHEN_BUSY)
