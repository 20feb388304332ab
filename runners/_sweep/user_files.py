"""Digests of the user's Python files, by which a saved case is known to be out of date."""

import hashlib
import sys
from collections.abc import Collection
from pathlib import Path

from .._core.user_code import is_users, shown


def digest(path: Path | str) -> str | None:
    try:
        return _short_hash(Path(path).read_bytes())
    except OSError:
        return None


def combined(digests: Collection[str | None]) -> str | None:
    return _short_hash(" ".join(sorted(set(map(str, digests)))).encode()) if digests else None


class Imports:
    """The user's files that this process imports from now on: a creator's file often only wraps the kernel's."""

    def __init__(self) -> None:
        self._seen = set(sys.modules)
        # What these load later is theirs too, such as the code that torch.compile generates.
        self._earlier_packages = {name.partition(".")[0] for name in self._seen}
        self._digests: dict[str, str] = {}

    def look(self) -> dict[str, str]:
        """By path. Each file is read once, since an edit does not reach a module that is already loaded."""
        for name in sorted(sys.modules.keys() - self._seen):
            self._seen.add(name)
            file = str(getattr(sys.modules.get(name), "__dict__", {}).get("__file__"))
            is_new = name.partition(".")[0] not in self._earlier_packages
            if is_new and file.endswith(".py") and is_users(file) and (found := digest(file)):
                self._digests[str(shown(file))] = found
        return dict(self._digests)


def _short_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
