"""What the files are called."""

import itertools
import re
from collections.abc import Iterator

PREFIX = "validation_metrics"
LATEST = "validation-metrics-latest.json"


def versions(name: str) -> Iterator[str]:
    """The name, then those to try if it is taken: `-v1`, `-v2` and so on, as Lightning numbers checkpoints."""
    yield name
    stem, number = re.sub(r"(-v\d+)?\.json$", "", name), re.search(r"-v(\d+)\.json$", name)
    for version in itertools.count(int(number[1]) + 1 if number else 1):
        yield f"{stem}-v{version}.json"
