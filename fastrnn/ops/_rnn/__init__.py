from .._backend import fallback


def backend(cell, device, dtype, hidden, batch, directions):
    return fallback(device.type)


def layer(cell, x, state, weights, batch_sizes=None, order=None):
    raise NotImplementedError
