"""How benchmarks print what they have measured several times."""

import statistics


def mean_of(values, digits=0):
    """With its standard error."""
    error = statistics.stdev(values) / len(values) ** 0.5 if len(values) > 1 else float("nan")
    return f"{statistics.mean(values):.{digits}f} ± {error:.{digits}f}"
