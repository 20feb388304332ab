"""The module that a `BenchResult` pickled by release 1.0.0 names."""

from ._compat import BenchResult as BenchResult
