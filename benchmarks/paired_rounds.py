"""Stores and summarises timings in which the tools take turns, so that a round's ratio cancels the machine load."""

import json
from math import exp, inf, log


def write_runs(path, runs):
    """Write a JSON list with one run on each line."""
    path.write_text("[\n" + ",\n".join(map(json.dumps, runs)) + "\n]\n")


def group_runs(runs, *keys):
    """Return the runs, in order, under the tuple of their values for `keys`."""
    groups = {}
    for run in runs:
        groups.setdefault(tuple(run[key] for key in keys), []).append(run)
    return groups


def format_seconds(runs):
    """Return the mean CPU seconds with its 95% interval."""
    return "{:.2f} [{:.2f}, {:.2f}]".format(*_estimate_mean([run["cpu_seconds"] for run in runs]))


def estimate_time_ratio(runs, reference_runs):
    """Return the geometric mean of the ratios of CPU seconds within a round, and the bounds of its 95% interval."""
    reference = {run["round"]: run["cpu_seconds"] for run in reference_runs}
    return tuple(map(exp, _estimate_mean([log(run["cpu_seconds"] / reference[run["round"]]) for run in runs])))


def format_time_ratio(runs, reference_runs, digits=1):
    value, low, high = (f"{number:.{digits}f}" for number in estimate_time_ratio(runs, reference_runs))
    return f"{value}x [{low}, {high}]" if len(runs) > 1 else f"{value}x"


def _estimate_mean(values):
    if len(values) == 1:
        return values[0], -inf, inf
    from lorascope.stats import estimate_mean  # Imported late, since a child's peak memory includes its parent's.

    estimate = estimate_mean(values)
    return estimate.value, estimate.low, estimate.high
