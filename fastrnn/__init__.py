"""Check and time recurrent models and kernels."""

from pathlib import Path as _Path
from typing import TYPE_CHECKING

from ._lazy import lazy_names

if TYPE_CHECKING:
    from .runners._api import Verdict, assert_matches, benchmark, verify
    from .runners._data.results import read_results

__version__ = "1.1.0"
__all__ = ["Verdict", "__version__", "assert_matches", "benchmark", "read_results", "verify"]

# In a checkout, factory/ and runners/ sit beside this package; an install puts them inside it.
_root = _Path(__file__).resolve().parent.parent
if (_root / "setup.cfg").is_file() and (_root / "runners").is_dir():
    __path__.append(str(_root))

# Loaded on first use: a model that only wants a layer needs neither pandas nor the runners.
__getattr__, __dir__ = lazy_names(
    globals(),
    {
        ".runners._api": ["Verdict", "assert_matches", "benchmark", "verify"],
        ".runners._data.results": ["read_results"],
    },
    submodules=["nn", "ops"],
)
