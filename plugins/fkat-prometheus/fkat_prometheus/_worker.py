"""The helper process, which alone imports prometheus_client and touches the destinations."""

import os
from pathlib import Path

from fkat_core.toolkit import serve
from fkat_prometheus import _gateway, _textfile
from fkat_prometheus._series import Group, Sample


class Service:
    """What the job's process may ask of this one."""

    def send(
        self,
        sent: list[Group],
        labels: dict[str, str],
        textfile: str | None,
        url: str | None,
        job: str,
    ) -> str | None:
        """Send the groups to the textfile and the gateway, even if one fails. Returns the gateway's refusal, if any."""
        groups = [_with_labels(labels, key, samples) for key, samples in sent]
        try:
            if textfile:
                _textfile.update(Path(textfile), groups)
        finally:
            refusal = _push(url, job, groups) if url else None
        return refusal


def _with_labels(labels: dict[str, str], key: dict[str, str], samples: list[Sample]) -> Group:
    """The group for `key`, with the user's `labels` and the key's own added to each sample."""
    return Group(key, [Sample(name, labels | key | own, value) for name, own, value in samples])


def _push(url: str, job: str, groups: list[Group]) -> str | None:
    refusal = None
    for group in groups:
        try:
            _gateway.push(url, job, group)
        except _gateway.Refused as error:
            refusal = str(error)
    return refusal


if __name__ == "__main__":
    os.umask(os.umask(0) & 0o022)  # node_exporter runs as another user, and has to read the textfile
    serve(Service())
