"""The process that runs MLflow's own client."""

import functools
import os
import posixpath
import tempfile
from typing import Any

from urllib3 import HTTPConnectionPool

from fkat_core.toolkit import patch, serve
from fkat_mlflow._refusal import Refused, require_active

# The HTTP status that stands for each of MLflow's error codes, since a database gives none.
_STATUSES = {
    "INVALID_PARAMETER_VALUE": 400,
    "RESOURCE_DOES_NOT_EXIST": 404,
    "TEMPORARILY_UNAVAILABLE": 503,
}


class Client:
    """All that the sink asks of MLflow. Each call can be repeated without harm."""

    @functools.cached_property
    def _mlflow(self) -> Any:
        import mlflow

        return mlflow.MlflowClient()

    def find_run(self, experiment: str, tag: str, value: str, create: bool) -> str | None:
        """The id of the experiment's oldest run with this tag."""
        found = self._mlflow.get_experiment_by_name(experiment)
        if found:
            require_active(found.lifecycle_stage)
            experiment_id = found.experiment_id
        elif create:
            experiment_id = self._mlflow.create_experiment(experiment)
        else:
            return None
        runs = self._mlflow.search_runs(
            [experiment_id],
            f"tags.`{tag}` = '{value}'",
            max_results=1,
            order_by=["attributes.start_time ASC"],
        )
        if not runs and create:
            runs = [self._mlflow.create_run(experiment_id, tags={tag: value}, run_name=value)]
        return str(runs[0].info.run_id) if runs else None

    def describe(self, run_id: str) -> dict[str, Any]:
        run = self._mlflow.get_run(run_id)
        return {"status": run.info.status, "tags": run.data.tags}

    def log_metrics(self, run_id: str, points: list[dict[str, Any]]) -> None:
        """Log the points. MLflow keeps only one of those that agree in key, step, timestamp and value."""
        from mlflow.entities import Metric

        metrics = [Metric(**point) for point in points]
        self._mlflow.log_batch(run_id, metrics=metrics, synchronous=True)

    def set_tags(self, run_id: str, tags: dict[str, str]) -> None:
        from mlflow.entities import RunTag

        run_tags = [RunTag(name, text) for name, text in tags.items()]
        self._mlflow.log_batch(run_id, tags=run_tags, synchronous=True)

    def set_status(self, run_id: str, status: str) -> None:
        if status == "RUNNING":
            self._mlflow.update_run(run_id, status)
        else:
            self._mlflow.set_terminated(run_id, status)

    def upload(self, run_id: str, source: str, name: str) -> None:
        folder, file = posixpath.split(name)
        with tempfile.TemporaryDirectory() as scratch:
            link = os.path.join(scratch, file)  # an artifact gets its file's name
            os.symlink(source, link)
            self._mlflow.log_artifact(run_id, link, folder or None)


class Service:
    """Calls the `Client` with the job's present login, and tells how the server refused."""

    def __init__(self) -> None:
        self._client = Client()
        self._response: Any = None
        request = HTTPConnectionPool._make_request

        # MLflow's errors have lost the status and the headers.
        def noting_the_response(*arguments: Any, **options: Any) -> Any:
            self._response = None
            response = request(*arguments, **options)
            self._response = response
            return response

        patch(HTTPConnectionPool, "_make_request", noting_the_response)

    def call(
        self,
        method: str,
        arguments: list[Any],
        login: dict[str, str | None],
    ) -> dict[str, Any]:
        for name, value in login.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value
        self._response = None
        try:
            return {"result": getattr(self._client, method)(*arguments)}
        except Refused as refusal:
            return {"refusal": [refusal.status, str(refusal), None]}
        except Exception as error:
            response = self._response
            reason = " ".join(str(error).split())[:600]
            if response is not None and response.status >= 400:
                message = f"the server answered {response.status}: {reason}"
                return {"refusal": [response.status, message, response.headers.get("Retry-After")]}
            status = _STATUSES.get(getattr(error, "error_code", ""))
            if status:
                return {"refusal": [status, reason, None]}
            raise


if __name__ == "__main__":
    serve(Service())
