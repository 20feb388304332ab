"""How far a sweep has come, on stderr: a bar on a terminal, and a line for each case in a log."""

import sys
import time

from tqdm import tqdm

BAR = "{percentage:3.0f}%|{bar:20}| {elapsed} {desc}"


class SweepProgress:
    def __init__(self, total: int, done: int) -> None:
        self._total, self._resumed, self._done = total, done, done
        self._start = time.monotonic()
        self._left = "?"
        self._bar = tqdm(total=total, initial=done, leave=False, disable=None, bar_format=BAR)

    def activity(self, text: str) -> None:
        self._bar.set_description_str(f"{self._state()}, {text}")

    def finished(self, label: str) -> None:
        self._done += 1
        pace = (time.monotonic() - self._start) / (self._done - self._resumed)
        self._left = tqdm.format_interval(pace * (self._total - self._done))
        if self._bar.disable:
            print(f"{self._state()}: finished {label}", file=sys.stderr, flush=True)
        else:
            self._bar.n = self._done
            self.activity(f"finished {label}")

    def close(self) -> None:
        self._bar.close()

    def _state(self) -> str:
        return f"{self._done}/{self._total} cases, {self._left} left"
