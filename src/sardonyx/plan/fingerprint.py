"""Recognise kernels that differ only in the memory they use, as a network's repeated layers do."""

import dataclasses
import functools

import numpy as np

from ..symbolic.expr import Computed, Expr
from ..symbolic.index import Atom, Axis, Compound, Iteration, Poly
from .memory import Storage

_PLAIN = {int, str, bool, type(None)}
_SHARED = Expr, Atom, Storage


class Fingerprint:
    """Structures that differ only in their storages have equal `key`s, and their `storages` correspond in order."""

    def __init__(self, structure: object) -> None:
        self.storages: list[Storage] = []
        self._numbers: dict[int, int] = {}
        self._parts: list[object] = []
        self._visit(structure)

    @functools.cached_property
    def key(self) -> tuple[object, ...]:
        return tuple([x.tobytes() if isinstance(x, np.ndarray) else x for x in self._parts])

    def _visit(self, x: object) -> None:
        if type(x) in _PLAIN:
            self._parts += type(x), x
            return
        if isinstance(x, _SHARED):
            if id(x) in self._numbers:
                self._parts += "again", self._numbers[id(x)]
                return
            self._numbers[id(x)] = len(self._numbers)
        children: list[object] | tuple[object, ...]
        match x:
            case tuple():
                children = x
            case Expr():
                children = x.op, x.dtype, x.operands, x.indices, x.detail
            case Axis():
                children = (x.extent,)
            case Iteration():
                children = ()
            case Compound(varies=True):
                children = x.kind, x.left, x.right
            case Computed(varies=True):
                children = x.expr, x.extent
            case Poly() if not isinstance(x, Atom):
                children = list(x.terms.items())
            case Storage():
                self.storages.append(x)
                children = x.place, x.dtype, x.size
            case _ if dataclasses.is_dataclass(x):
                children = [getattr(x, field.name) for field in dataclasses.fields(x) if field.compare]
            case _:
                self._parts += type(x), x
                return
        self._parts += type(x), len(children)
        for child in children:
            self._visit(child)
