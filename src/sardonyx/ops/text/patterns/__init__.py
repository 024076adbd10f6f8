"""Regular expressions with RE2's meaning. They run on the `regex` package, which free-threaded Python has too."""

import functools
from collections.abc import Iterator

import regex

from ....errors import InvalidGraph
from .automaton import Automaton, Span
from .syntax import parse

_TIMEOUT, _TIMEOUT_PER_CHARACTER = 5e-3, 1e-6  # seconds


class Pattern:
    """The library backtracks, which is quick but has no bound. Where it takes too long, an automaton takes over."""

    def __init__(self, source: str) -> None:
        try:
            self._tree = parse(source)
            self._any, self._longest = (regex.compile(self._tree.text, regex.V1 | mode) for mode in (0, regex.POSIX))
        except (regex.error, ValueError) as error:
            reason = str(error).partition(" at position")[0]  # a position in the translation would mislead
            raise InvalidGraph(f"the regular expression {source!r} cannot be read: {reason}") from None

    @functools.cached_property
    def _automaton(self) -> Automaton:
        return Automaton(self._tree)

    def matches(self, text: str) -> bool:
        """Returns whether the pattern matches all of `text`."""
        try:
            return self._any.fullmatch(text, timeout=_timeout(text)) is not None
        except TimeoutError:
            return self._automaton.search(text, 0) == (0, len(text))

    def spans(self, text: str, shortest: int) -> Iterator[Span]:
        """Yield each leftmost longest match. After one shorter than `shortest`, the search moves on by one."""
        place, timeout, backtracking = 0, _timeout(text), True
        while place <= len(text):
            try:
                if backtracking:
                    match = self._longest.search(text, place, timeout=timeout)
                    span = match.span() if match else None
                else:
                    span = self._automaton.search(text, place)
            except TimeoutError:
                backtracking = False
                continue
            if span is None:
                return
            yield span
            place = span[1] if span[1] - span[0] >= shortest else span[0] + 1


def _timeout(text: str) -> float:
    return _TIMEOUT + _TIMEOUT_PER_CHARACTER * len(text)


compiled = functools.lru_cache(maxsize=256)(Pattern)
