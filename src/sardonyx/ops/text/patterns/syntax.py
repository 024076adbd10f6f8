"""Read RE2's syntax into a tree, whose `text` means the same to version 1 of the `regex` package's syntax."""

import functools
import re
from dataclasses import dataclass

import regex

_MAX_REPEATS = 1000  # RE2's limit, which nested counts share
_MAX_DEPTH = 50

_POSIX_CLASSES = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "ascii": r"\x00-\x7f",
    "blank": r"\t ",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": r"\t-\r ",
    "upper": "A-Z",
    "word": "0-9A-Za-z_",
    "xdigit": "0-9A-Fa-f",
}
_PERL_CLASSES = {"d": "0-9", "s": r"\t\n\f\r ", "w": _POSIX_CLASSES["word"]}
_PROPERTIES = {"Any": r"\x00-\U0010ffff", "C": r"\p{Cc}\p{Cf}\p{Co}\p{Cs}"}
_CONTROLS = dict(zip("afnrtv", "\a\f\n\r\t\v", strict=True))
_ASSERTIONS = {"A": r"\A", "z": r"\Z", "b": r"(?a:\b)", "B": r"(?a:\B)"}
_NUMBER = "(0|[1-9][0-9]{0,8})"


@dataclass(frozen=True)
class Atom:
    """One character of a class, or a boundary."""

    text: str
    repeats = 1  # the product of the counts that are nested in a node


@dataclass(frozen=True)
class Choice:
    alternatives: list[list["Node"]]

    @property
    def text(self) -> str:
        return f"(?:{'|'.join(''.join(part.text for part in parts) for parts in self.alternatives)})"

    @property
    def repeats(self) -> int:
        return max((part.repeats for parts in self.alternatives for part in parts), default=1)


@dataclass(frozen=True)
class Repetition:
    part: "Node"
    least: int
    most: int | None

    @property
    def text(self) -> str:
        return f"(?:{self.part.text}){{{self.least},{'' if self.most is None else self.most}}}"

    @property
    def repeats(self) -> int:
        return self.part.repeats * max(self.least, self.most or 1)


type Node = Atom | Choice | Repetition


def parse(pattern: str) -> Node:
    """Raises `ValueError` if RE2 would refuse the pattern."""
    return _Parser(pattern).group(frozenset(), 0)


class _Parser:
    """Flags are applied to each atom as it is read, since the two libraries give them different scopes."""

    def __init__(self, pattern: str) -> None:
        self._pattern, self._place = pattern, 0

    def _take(self, syntax: str) -> re.Match[str] | None:
        if match := re.compile(syntax, re.DOTALL).match(self._pattern, self._place):
            self._place = match.end()
        return match

    def group(self, flags: frozenset[str], depth: int) -> Choice:
        """Parse up to the closing parenthesis, or at depth 0 to the end."""
        if depth > _MAX_DEPTH:
            raise ValueError(f"its groups are nested more than {_MAX_DEPTH} deep")
        alternatives: list[list[Node]] = [[]]
        while not self._take(r"\)" if depth else r"\Z"):
            parts = alternatives[-1]
            if self._take(r"\Z|\)"):
                raise ValueError("its parentheses do not pair up")
            if self._take(r"\|"):
                alternatives.append([])
            elif counts := self._counts():
                if not parts or self._counts():
                    raise ValueError("a repetition has nothing to repeat")
                parts[-1] = Repetition(parts[-1], *counts)
                if parts[-1].repeats > _MAX_REPEATS:
                    raise ValueError(f"it repeats something more than {_MAX_REPEATS} times")
            elif match := self._take(r"\(\?([imsU]*)(?:-([imsU]+))?([:)])"):
                changed = (flags | set(match[1])) - set(match[2] or "")
                if match[3] == ":":
                    parts.append(self.group(changed, depth + 1))
                else:
                    flags = changed
            elif self._take(r"\((?:\?P?<\w+>|(?!\?))"):
                parts.append(self.group(flags, depth + 1))
            elif self._take(r"\("):
                raise ValueError("RE2 has no group of that kind")
            elif match := self._take(r"\\Q(.*?)(?:\\E|\Z)"):
                parts += (Atom(_one_of(_span(letter, letter, flags))) for letter in match[1])
            else:
                parts.append(Atom(self._atom(flags)))
        return Choice(alternatives)

    def _counts(self) -> tuple[int, int | None] | None:
        """Laziness is dropped: it changes neither whether a text matches, nor the longest match."""
        if match := self._take(r"([*+?])\??"):
            return int(match[1] == "+"), 1 if match[1] == "?" else None
        if match := self._take(rf"\{{{_NUMBER}(,{_NUMBER}?)?\}}\??"):
            return int(match[1]), None if match[2] == "," else int(match[3] or match[1])
        return None

    def _atom(self, flags: frozenset[str]) -> str:
        if self._take(r"\."):
            return "(?s:.)" if "s" in flags else r"[^\n]"
        if self._take(r"\^"):
            return r"(?<![^\n])" if "m" in flags else r"\A"
        if self._take(r"\$"):
            return r"(?![^\n])" if "m" in flags else r"\Z"
        if match := self._take(r"\\([AzbB])"):
            return _ASSERTIONS[match[1]]
        if match := self._take(r"\[(\^?)"):
            members = [self._member(flags)]
            while not self._take(r"\]"):
                members.append(self._member(flags))
            return _one_of("".join(members), bool(match[1]))
        return _one_of(self._named_class(flags) or _span(letter := self._character(), letter, flags))

    def _member(self, flags: frozenset[str]) -> str:
        if match := self._take(r"\[:(\^?)(.*?):\]"):
            if match[2] not in _POSIX_CLASSES:
                raise ValueError(f"there is no class {match[0]}")
            return _one_of(_folded(_POSIX_CLASSES[match[2]], flags), bool(match[1]))
        if named := self._named_class(flags):
            return named
        first = self._character()
        return _span(first, self._character() if self._take(r"-(?!\])") else first, flags)

    def _named_class(self, flags: frozenset[str]) -> str | None:
        if match := self._take(r"\\([dswDSW])"):
            return _one_of(_folded(_PERL_CLASSES[match[1].lower()], flags), match[1].isupper())
        if match := self._take(r"\\([pP])(?:([A-Z])|\{(\^?)([A-Z][A-Za-z_]*)\})"):
            name = match[2] or match[4]
            members = _PROPERTIES.get(name, rf"\p{{{name}}}")
            return _one_of(_folded(members, flags), (match[1] == "P") != bool(match[3]))
        return None

    def _character(self) -> str:
        if match := self._take(r"\\(0[0-7]{0,2}|[1-7][0-7]{1,2})"):
            return chr(int(match[1], 8))
        if match := self._take(r"\\x(?:([0-9A-Fa-f]{2})|\{0*([0-9A-Fa-f]{1,6})\})"):
            return chr(int(match[1] or match[2], 16))
        if match := self._take(r"\\([afnrtv])"):
            return _CONTROLS[match[1]]
        if match := self._take(r"[^\\]|\\[\x00-/:-@\[-`{-\x7f]"):
            return match[0][-1]
        rest = self._pattern[self._place : self._place + 2]
        raise ValueError(f"the escape {rest} is not supported" if rest else "a bracket is not closed")


def _one_of(members: str, negated: bool = False) -> str:
    return f"[{'^' * negated}{members}]"


def _escaped(letter: str) -> str:
    return rf"\U{ord(letter):08x}"


def _span(first: str, last: str, flags: frozenset[str]) -> str:
    return _folded(_escaped(first) if first == last else f"{_escaped(first)}-{_escaped(last)}", flags)


def _folded(members: str, flags: frozenset[str]) -> str:
    """Add the other cases of each member, if case is ignored. RE2 does this before it negates a class."""
    if "i" not in flags:
        return members
    folds = _simple_folds()
    found = set(regex.findall(_one_of(members), "".join(folds), regex.VERSION1))
    wanted = {folds[letter] for letter in found}
    return members + "".join(_escaped(other) for other, fold in folds.items() if fold in wanted and other not in found)


@functools.cache
def _simple_folds() -> dict[str, str]:
    """Letters are cases of each other if they fold alike. The library's own folding would add the Turkish i's."""
    letters = map(chr, range(0x20000))  # no later plane has cases
    return {x: x.casefold() for x in letters if x.casefold() != x or x.upper() != x}
