"""Starts a worker. Usage: python -m fastrnn.runners._sweep.worker_main CHANNEL BEACON, both inherited descriptors."""

import ctypes
import signal
import sys

_PR_SET_PDEATHSIG = 1

if __name__ == "__main__":
    # Even a worker that hangs in a kernel must free its GPU when the sweep is killed.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))

    from .worker import serve

    serve(*map(int, sys.argv[1:]))
