"""Counts of published and dropped frames, by cause."""

import re
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from dmsr_ros.pipeline.prediction import NoFallbackError
from dmsr_ros.utils.errors import InputError

# Kinds of notice about a published frame.
BLIND = "blind"  # the sensor is blocked, and its empty obstacle cloud was withheld
BLOCKED = "blocked"  # the sensor is blocked, and the points that it measured were published
WITHOUT_COLOUR, FALLBACK = "without_colour", "fallback"
MAX_TEXTS_PER_KIND = 4


class DropError(InputError):
    """A frame cannot be used. `cause` is the key that it is counted under."""

    def __init__(self, cause: str, message: str) -> None:
        super().__init__(message)
        self.cause = cause


class FrameStatistics:
    """Thread-safe counters. `on_problem(cause, text)` is called for each drop and notice."""

    def __init__(self, on_problem: Callable[[str, str], None] = lambda cause, text: None) -> None:
        self._on_problem = on_problem
        self._lock = threading.Lock()
        self._drops: Counter[str] = Counter()
        self._texts: dict[str, dict[str, tuple[int, str]]] = {}
        self.notices: Counter[str] = Counter()
        self.published = 0
        self.fallbacks = 0  # frames without colour, or by the patch method

    @property
    def drops(self) -> dict[str, int]:
        with self._lock:
            return dict(self._drops)

    def record_drop(self, cause: str, message: str) -> None:
        with self._lock:
            self._drops[cause] += 1
            self._record_text(cause, message)
        self._on_problem(cause, message)

    def record_error(self, error: InputError) -> None:
        default = "no_fallback" if isinstance(error, NoFallbackError) else "malformed"
        self.record_drop(error.cause if isinstance(error, DropError) else default, str(error))

    def record_frame(self, notices: Mapping[str, str]) -> None:
        with self._lock:
            self.published += 1
            self.fallbacks += WITHOUT_COLOUR in notices or FALLBACK in notices
            self.notices.update(notices.keys())
            for kind, text in notices.items():
                self._record_text(kind, text)
        for kind, text in notices.items():
            self._on_problem(kind, text)

    def describe_drops(self) -> str:
        return "; ".join(f"{n} dropped: {text}" for n, text in self._get_texts(self.drops))

    def describe_notices(self) -> list[str]:
        texts = self._get_texts(self.notices)
        return [f"{count} of {self.published} frames: {text}" for count, text in texts]

    def _record_text(self, kind: str, text: str) -> None:
        """Texts that differ only in their numbers are counted together, under the latest."""
        texts, key = self._texts.setdefault(kind, {}), re.sub(r"-?[\d.]+", "", text)
        if key not in texts and len(texts) >= MAX_TEXTS_PER_KIND:
            key, text = "", "other causes of the same kind"
        texts[key] = texts.get(key, (0, ""))[0] + 1, text

    def _get_texts(self, kinds: Iterable[str]) -> list[tuple[int, str]]:
        return [entry for kind in kinds for entry in self._texts[kind].values()]
