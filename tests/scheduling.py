"""The order of the GPU tests. Work stealing gives each worker one stretch of the list, and steals by count alone."""

# The other folders' GPU tests run whole commands, for up to a minute each.
_SHORT = "tests/nn/", "tests/ops/"


def long_ones_first(items, workers):
    """Each stretch starts with its share of the long tests. Short ones stay beside those that share their kernels."""
    long = [item for item in items if not item.nodeid.startswith(_SHORT)]
    short = [item for item in items if item.nodeid.startswith(_SHORT)]
    ordered = []
    for worker in range(workers):
        own = long[worker::workers]
        room = max(0, (len(items) - len(ordered)) // (workers - worker) - len(own))
        ordered += own + short[:room]
        del short[:room]
    return ordered
