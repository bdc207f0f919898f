"""Speaks to a tracking server through MLflow's REST API.

MLflow's own client takes seconds and over 100 MB to import, retries for minutes, and draws from the job's
`random` stream while it does.
"""

import configparser
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from fkat_mlflow import _uri
from fkat_mlflow._library import LibraryClient
from fkat_mlflow._refusal import RateLimit, Refused, require_active

_TIME_TO_CONNECT = 5
_TIME_TO_ANSWER = 120  # as in MLflow's client
_MULTIPART_SIZE = 500 * 1024**2  # likewise
_ONLY_THE_LIBRARY_KNOWS = ("MLFLOW_TRACKING_AUTH", "MLFLOW_TRACKING_AWS_SIGV4", "MLFLOW_WORKSPACE")
_NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


def can_reach(uri: str) -> bool:
    """Whether this is a server, and asks for no more than a password, a token or a certificate."""
    from importlib.metadata import entry_points

    if not uri.startswith(("http://", "https://")):
        return False
    if any(os.environ.get(name) for name in _ONLY_THE_LIBRARY_KNOWS):
        return False
    return not entry_points(group="mlflow.request_header_provider")


class RestClient:
    """Does over HTTP what `_worker.Client` does through MLflow's library. That class describes the methods."""

    def __init__(self, uri: str) -> None:
        import requests

        self._address = _uri.public(uri)
        self._library = LibraryClient(uri)
        self._artifact_roots: dict[str, str] = {}
        self._session = requests.Session()
        self._login_in_uri = _uri.credentials(uri)
        self._limit = RateLimit()

    def find_run(self, experiment: str, tag: str, value: str, create: bool) -> str | None:
        experiment_id = self._find_experiment(experiment, create)
        if experiment_id is None:
            return None
        search = {
            "experiment_ids": [experiment_id],
            "filter": f"tags.`{tag}` = '{value}'",
            "order_by": ["attributes.start_time ASC"],
            "max_results": 1,
        }
        runs = self._call("POST", "runs/search", json=search).get("runs")
        if not runs and create:
            new_run = {
                "experiment_id": experiment_id,
                "run_name": value,
                "start_time": int(time.time() * 1000),
                "tags": _pairs({tag: value}),
            }
            runs = [self._call("POST", "runs/create", json=new_run)["run"]]
        return str(runs[0]["info"]["run_id"]) if runs else None

    def describe(self, run_id: str) -> dict[str, Any]:
        run = self._call("GET", "runs/get", params={"run_id": run_id})["run"]
        self._artifact_roots[run_id] = run["info"]["artifact_uri"]
        tags = {tag["key"]: tag.get("value", "") for tag in run.get("data", {}).get("tags", [])}
        return {"status": run["info"]["status"], "tags": tags}

    def log_metrics(self, run_id: str, points: Sequence[Mapping[str, Any]]) -> None:
        metrics = [{**point, "value": _for_json(point["value"])} for point in points]
        self._call("POST", "runs/log-batch", json={"run_id": run_id, "metrics": metrics})

    def set_tags(self, run_id: str, tags: Mapping[str, str]) -> None:
        self._call("POST", "runs/log-batch", json={"run_id": run_id, "tags": _pairs(tags)})

    def set_status(self, run_id: str, status: str) -> None:
        end = {} if status == "RUNNING" else {"end_time": int(time.time() * 1000)}
        self._call("POST", "runs/update", json={"run_id": run_id, "status": status, **end})

    def upload(self, run_id: str, source: str, name: str) -> None:
        if run_id not in self._artifact_roots:
            self.describe(run_id)
        scheme, _, root = self._artifact_roots[run_id].partition(":")
        is_proxied = scheme == "mlflow-artifacts" and not root.startswith("//")
        if is_proxied and not _is_large(source) and self._put(source, f"{root}/{quote(name)}"):
            return
        self._library.upload(run_id, source, name)  # it knows S3 and the other stores, and uploads in parts

    def close(self) -> None:
        self._session.close()
        self._library.close()

    def _find_experiment(self, name: str, create: bool) -> Any:
        """The experiment's id. If there is none, it is made if `create` is set, and otherwise the result is None."""
        try:
            answer = self._call("GET", "experiments/get-by-name", params={"experiment_name": name})
            found = answer["experiment"]
        except Refused as refusal:
            if refusal.status != 404:
                raise
            if not create:
                return None
            found = self._call("POST", "experiments/create", json={"name": name})
        require_active(found.get("lifecycle_stage", "active"))
        return found["experiment_id"]

    def _put(self, source: str, path: str) -> bool:
        """Upload through the server. False if it refuses in a way that MLflow's library may get around."""
        try:
            with Path(source).open("rb") as file:
                self._request("PUT", f"mlflow-artifacts/artifacts{path}", data=file)
        except Refused as refusal:
            if refusal.status in (401, 413) or refusal.is_overload:
                raise
            return False
        return True

    def _call(self, method: str, endpoint: str, **content: Any) -> Any:
        response = self._request(method, f"mlflow/{endpoint}", **content)
        try:
            return response.json()
        except ValueError:
            raise ConnectionError(f"{self._address} does not answer as an MLflow server does") from None

    def _request(self, method: str, endpoint: str, **content: Any) -> Any:
        import requests

        self._limit.check()
        url = f"{self._address}/api/2.0/{endpoint}"
        access = _access(self._login_in_uri)
        try:
            response = self._session.request(method, url, timeout=_timeouts(), **access, **content)
        except requests.RequestException as error:
            cause: BaseException = error
            while cause.__context__:
                cause = cause.__context__
            raise ConnectionError(f"no answer from {self._address}: {cause}") from None
        if not response.ok:
            reason = " ".join(response.text.split())[:300]
            message = f"{self._address} answered {response.status_code}: {reason}"
            retry_after = response.headers.get("Retry-After")
            raise self._limit.refusal(response.status_code, message, retry_after)
        return response


def _timeouts() -> tuple[int, int]:
    """The timeouts in seconds: for connecting, and between two bytes of the answer."""
    seconds = _whole_number("MLFLOW_HTTP_REQUEST_TIMEOUT")
    return (seconds, seconds) if seconds else (_TIME_TO_CONNECT, _TIME_TO_ANSWER)


def _is_large(path: str) -> bool:
    """Whether MLflow's client would send the file in parts, to a server that takes them."""
    minimum = _whole_number("MLFLOW_MULTIPART_UPLOAD_MINIMUM_FILE_SIZE")
    return os.path.getsize(path) >= (_MULTIPART_SIZE if minimum is None else minimum)


def _whole_number(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    if text and not text.isdecimal():
        raise ValueError(f'{variable} must be a whole number, and is "{text}"')
    return int(text) if text else None


def _access(login: tuple[str, str] | None) -> dict[str, Any]:
    """The login and TLS arguments for `requests`. They are read each time, as logins are renewed during a job."""
    verify: bool | str = os.environ.get("MLFLOW_TRACKING_SERVER_CERT_PATH") or True
    if os.environ.get("MLFLOW_TRACKING_INSECURE_TLS", "").lower() in ("true", "1"):
        verify = False
    certificate = os.environ.get("MLFLOW_TRACKING_CLIENT_CERT_PATH")
    access: dict[str, Any] = {"cert": certificate, "verify": verify}

    login = login or _login()
    token = os.environ.get("MLFLOW_TRACKING_TOKEN")
    if login:
        user, password = login
        access["auth"] = (user.encode(), password.encode())
    elif token:
        access["headers"] = {"Authorization": f"Bearer {token.strip()}"}
    return access


def _login() -> tuple[str, str] | None:
    file = configparser.ConfigParser()

    def setting(name: str) -> str:
        return os.environ.get(name) or file.get("mlflow", name, fallback="")

    try:
        file.read(os.path.expanduser("~/.mlflow/credentials"))
        user = setting("MLFLOW_TRACKING_USERNAME")
        password = setting("MLFLOW_TRACKING_PASSWORD")
    except configparser.Error as error:  # whose message quotes the password
        raise ValueError(f"~/.mlflow/credentials cannot be read ({type(error).__name__})") from None
    return (user, password) if user and password else None


def _for_json(value: float) -> float | str:
    return _NOT_FINITE.get(str(value), value)


def _pairs(tags: Mapping[str, str]) -> list[dict[str, str]]:
    return [{"key": key, "value": value} for key, value in tags.items()]
