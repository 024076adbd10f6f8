"""Thompson's automaton, which follows every way through a pattern at once and so reads each character only once."""

from dataclasses import dataclass, field

import regex

from .syntax import Atom, Choice, Node, Repetition

type Span = tuple[int, int]


@dataclass(eq=False)
class _State:
    successors: list["_State"] = field(default_factory=list)
    test: regex.Pattern[str] | None = None  # what must stand here to go on: a character, or a kind of boundary


def _entry(node: Node, after: _State) -> _State:
    """Build the states that match `node` and then continue at `after`, and return the first."""
    match node:
        case Atom():
            return _State([after], regex.compile(node.text, regex.V1))
        case Choice():
            entries = []
            for sequence in node.alternatives:
                state = after
                for part in reversed(sequence):
                    state = _entry(part, state)
                entries.append(state)
            return _State(entries)
        case Repetition(most=None):  # The last required copy is also the loop, or nested loops would double in size.
            loop = _State([after])
            state = _entry(node.part, loop)
            loop.successors.append(state)
            for _ in range(node.least - 1):
                state = _entry(node.part, state)
            return state if node.least else loop
    state = after
    for copy in reversed(range(node.most or 0)):
        state = _entry(node.part, state)
        state = state if copy < node.least else _State([state, after])
    return state


class Automaton:
    def __init__(self, tree: Node) -> None:
        self._accepting = _State()
        self._first = _entry(tree, self._accepting)

    def search(self, text: str, first: int) -> Span | None:
        """Returns the leftmost longest match from `first` on."""
        best: Span | None = None
        threads: list[tuple[_State, int]] = []  # Each has the start of its match, and the earliest comes first.
        for place in range(first, len(text) + 1):
            if best is None:
                threads.append((self._first, place))
            elif not threads:
                break
            pending, threads, seen = threads[::-1], [], set()
            while pending:
                state, start = pending.pop()
                if state in seen or (best and start > best[0]):
                    continue
                seen.add(state)
                if state is self._accepting:
                    best = start, place
                elif state.test is None:
                    pending += ((successor, start) for successor in state.successors)
                elif match := state.test.match(text, place):
                    (pending if match.end() == place else threads).append((state.successors[0], start))
        return best
