"""What the benchmarks share: choosing their parts, and summing up repeated runs."""

import sys
from statistics import median

import numpy as np


def chosen(*parts):
    """Those of the functions `parts` that the command line names, or all."""
    by_name = {part.__name__: part for part in parts}
    if unknown := set(sys.argv[1:]) - by_name.keys():
        sys.exit(f"There is no part {min(unknown)!r}. The parts are {', '.join(by_name)}.")
    return [by_name[name] for name in sys.argv[1:] or by_name]


def spread(runs):
    return f"{median(runs):.3g} ({min(runs):.3g} to {max(runs):.3g})"


def busiest(client, work):
    """The most seconds that any actor computes for during `work`."""
    before = [actor.busy_seconds for actor in client.status().actors]
    work()
    return np.subtract([actor.busy_seconds for actor in client.status().actors], before).max()
