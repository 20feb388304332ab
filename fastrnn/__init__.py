"""Check and time recurrent models and kernels."""

from pathlib import Path as _Path

__version__ = "0.1.0"
__all__ = ["__version__"]

# In a checkout, factory/ and runners/ sit beside this package; an install puts them inside it.
_root = _Path(__file__).resolve().parent.parent
if (_root / "setup.cfg").is_file() and (_root / "runners").is_dir():
    __path__.append(str(_root))
