"""Samples in Prometheus's text format, and back. It uses no registry, and so none of the client's modes."""

import re
from collections.abc import Iterable

from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from fkat_prometheus._series import METRICS, Sample


class _Families(Collector):
    """Samples sorted by their metrics, in the form that prometheus_client writes out."""

    def __init__(self, samples: Iterable[Sample]) -> None:
        self._families = {
            name: Metric(name.removesuffix("_total"), text, kind) for name, (kind, text) in METRICS.items()
        }
        for sample in samples:
            self._families[_family_of(sample.name)].add_sample(*sample)

    def collect(self) -> Iterable[Metric]:
        return [family for family in self._families.values() if family.samples]


def to_text(samples: Iterable[Sample]) -> bytes:
    return generate_latest(_Families(samples))


def from_text(text: str) -> list[Sample]:
    """Parse the text, and return fkat's samples in it. Raises ValueError if it is not in the format."""
    samples = []
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            if _family_of(sample.name) in METRICS and "run" in sample.labels:
                samples.append(Sample(sample.name, sample.labels, sample.value))
    return samples


def _family_of(name: str) -> str:
    return re.sub(r"_(bucket|count|sum)$", "", name)
