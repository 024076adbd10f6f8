"""Settings of the interpreter that a compilation changes while it lasts."""

import contextlib
import gc
import sys
from collections.abc import Iterator

from .locks import Lock, after_fork

_YOUNG_OBJECTS = 20_000  # Most of a compiler's objects live to its end, but collecting later raises the peak.
_SWITCH_SECONDS = 1e-4  # LLVM's thread needs the GIL a dozen times for each function, and waits this long each time.

_lock = Lock()
_compilations: set[object] = set()
_saved: list[tuple[int, float]] = []


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """The last compilation to end restores each setting, unless the program has changed it meanwhile."""
    with _lock:
        _compilations.add(this := object())
        if not _saved:
            _saved.append((young := gc.get_threshold()[0], sys.getswitchinterval()))
            gc.set_threshold(young and _YOUNG_OBJECTS)  # A threshold of 0 turns the collector off.
            sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        yield
    finally:
        with _lock:
            _compilations.discard(this)
            if not _compilations:
                _restore()


def _restore() -> None:
    _compilations.clear()
    if _saved:
        young, interval = _saved.pop()
        if gc.get_threshold()[0] == _YOUNG_OBJECTS:
            gc.set_threshold(young)
        if round(sys.getswitchinterval() * 1e6) == round(_SWITCH_SECONDS * 1e6):
            sys.setswitchinterval(interval + 1e-7)  # Python keeps whole microseconds, and rounds down.


after_fork(_restore)
