"""RNN, GRU and LSTM. One product projects the inputs of all steps; then a native loop runs the cell for each."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from ...errors import require
from ...symbolic import guards
from ...symbolic.expr import check, from_index
from ...symbolic.index import Index
from ...tensors.contraction import matmul
from ...tensors.recurrence import Recurrence
from ...tensors.tensor import Tensor, elementwise, tabulate
from ...tensors.views import concat, full, move_axis, reshape, section, transpose
from ..math.activations import RECURRENT_ACTIVATIONS
from ..math.arithmetic import where
from ..operands import require_shape
from ..registry import forwards, op

type Activation = Callable[[Tensor], Tensor]

_BACKWARDS = {"forward": [0], "reverse": [1], "bidirectional": [0, 1]}
_ACTIVATIONS = {name.lower(): function for name, function in RECURRENT_ACTIVATIONS.items()}


@dataclass(frozen=True, kw_only=True)
class _Settings:
    """The attributes that the three operators share."""

    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()
    activations: Sequence[str] = ()
    clip: float | None = None
    direction: str = "forward"
    hidden_size: int | None = None
    layout: int = 0
    output_sequence: int = 0

    def functions(self, defaults: Sequence[str], directions: int) -> list[list[Activation]]:
        """Returns each direction's activations. Each consumes the next alpha and beta, if it has such a parameter."""
        names, each = self.activations or [*defaults] * directions, len(defaults)
        require(len(names) >= each * directions, f"it needs {each * directions} activations, not {len(names)}")
        unused = {"alpha": list(self.activation_alpha), "beta": list(self.activation_beta)}
        functions: list[Activation] = []
        for activation in names:
            require(activation.lower() in _ACTIVATIONS, f"{activation!r} is not an activation")
            function = _ACTIVATIONS[activation.lower()]
            taken = [name for name in inspect.signature(function).parameters if unused.get(name)]
            functions.append(partial(function, **{name: unused[name].pop(0) for name in taken}))
        return [functions[n * each : (n + 1) * each] for n in range(directions)]


class _Step(NamedTuple):
    """What a cell works with in one step of one direction. Gates lie side by side along the last axis."""

    projected: Tensor
    recurrence: Tensor
    bias: Tensor
    peepholes: Tensor | None
    functions: Sequence[Activation]
    clip: float | None

    def gates(self, x: Tensor, first: int = 0, count: int = 1) -> Tensor:
        hidden = self.recurrence.shape[0]
        return section(x, x.rank - 1, first * hidden, count * hidden)

    def recurrent(self, h: Tensor, first: int, count: int) -> Tensor:
        return matmul(h, self.gates(self.recurrence, first, count)) + self.gates(self.bias, first, count)

    def sums(self, h: Tensor, first: int, count: int) -> list[Tensor]:
        """Returns the pre-activations of `count` gates, starting at gate `first`."""
        total = self.recurrent(h, first, count) + self.gates(self.projected, first, count)
        return [self.gates(total, n) for n in range(count)]

    def activate(self, which: int, x: Tensor) -> Tensor:
        return self.functions[which](x if self.clip is None else x.max(-self.clip).min(self.clip))


type Cell = Callable[..., Sequence[Tensor]]  # from a `_Step` and the states to the next states, the hidden one first


def _shaped(x: Tensor, shape: Sequence[Index], name: str) -> Tensor:
    """Check the shape of `x`, and return a view whose sizes are those very expressions."""
    require_shape(x, shape, name)
    return x if x.shape == tuple(shape) else tabulate(shape, lambda *i: x[i])


def _row(x: Tensor, n: Index) -> Tensor:
    return tabulate(x.shape[1:], lambda *i: x[(n, *i)])


def _run_direction(
    cell: Cell, whole: _Step, states: Sequence[Tensor], active: Tensor | None, backwards: int
) -> list[Tensor]:
    """Returns the final states, then the hidden state of every step. `whole` has the projections of all steps.

    Where a step is not `active` the states stay as they are, so a backward pass starts at each sequence's own end.
    """
    steps, hidden = whole.projected.shape[0], states[0].shape[1]

    def apart(state: Tensor) -> list[Tensor]:
        return [section(state, state.rank - 1, n * hidden, hidden) for n in range(len(states))]

    def in_order(x: Tensor) -> Tensor:
        return section(x, 0, steps - 1, steps, -1) if backwards else x

    def advance(state: Tensor, projected: Tensor, going: Tensor | None = None) -> Tensor:
        new = cell(whole._replace(projected=projected), *apart(state))
        return concat(
            new if going is None else [where(going, *pair) for pair in zip(new, apart(state), strict=True)], 1
        )

    history = Recurrence(concat(states, 1), [in_order(x) for x in (whole.projected, active) if x is not None], advance)
    outputs = in_order(apart(section(history, 0, 1, steps))[0])
    return [*apart(_row(history, steps)), outputs if active is None else where(active, outputs, 0)]


def _activity(lengths: Tensor, steps: Index, batch: Index) -> Tensor:
    """Returns a mask of shape (steps, batch, 1) that says which steps lie within each sequence."""
    lengths = _shaped(lengths, [batch], "sequence_lens")
    message = "sequence_lens must lie between 0 and the input's length"
    valid = elementwise(lambda n: check(n, (n >= 0) & (n <= steps), message), lengths)
    return tabulate((steps, batch, 1), lambda t, n, _: from_index(t, valid.dtype) < valid[n])


def _layer(
    cell: Cell,
    gates: int,
    activations: Sequence[str],
    inputs: Sequence[Any],
    initial: Sequence[Tensor | None],
    attributes: dict[str, Any],
) -> tuple[Tensor, ...]:
    (x, w, r, b, lengths, peepholes), settings = inputs, _Settings(**attributes)
    require(settings.direction in _BACKWARDS, f"{settings.direction!r} is not a direction")
    require(x.rank == w.rank == r.rank == 3, f"X, W and R must have rank 3, not {x.rank}, {w.rank} and {r.rank}")
    if settings.layout:
        x = move_axis(x, 1, 0)
        initial = [None if state is None else move_axis(state, 1, 0) for state in initial]
    (steps, batch, _), directions = x.shape, len(_BACKWARDS[settings.direction])
    hidden = settings.hidden_size or guards.fixed(r.shape[2])
    width, state_shape = gates * hidden, (directions, batch, hidden)
    w, r = _shaped(w, (directions, width, w.shape[2]), "W"), _shaped(r, (directions, width, hidden), "R")
    b = full((directions, 2 * width), 0, x.dtype) if b is None else _shaped(b, (directions, 2 * width), "B")
    peepholes = None if peepholes is None else _shaped(peepholes, (directions, 3 * hidden), "P")
    zeros = full(state_shape, 0, x.dtype)
    states = [zeros if state is None else _shaped(state, state_shape, "an initial state") for state in initial]
    active = None if lengths is None else _activity(lengths, steps, batch)
    functions = settings.functions(activations, directions)

    def run(n: int, backwards: int) -> list[Tensor]:
        if guards.equal(steps * batch, 0):
            return [*(_row(zeros, n) for _ in states), full((steps, batch, hidden), 0, x.dtype)]
        projected = matmul(x, transpose(_row(w, n), (1, 0))) + section(_row(b, n), 0, 0, width)
        whole = _Step(
            projected,
            transpose(_row(r, n), (1, 0)),
            section(_row(b, n), 0, width, width),
            None if peepholes is None else _row(peepholes, n),
            functions[n],
            settings.clip,
        )
        *last, history = _run_direction(cell, whole, [_row(state, n) for state in states], active, backwards)
        # As in ONNX Runtime, a sequence of no steps ends in zeros.
        return [*(state if active is None else where(_row(active, 0), state, 0) for state in last), history]

    passes = [run(n, backwards) for n, backwards in enumerate(_BACKWARDS[settings.direction])]
    *last, history = (concat([reshape(y, (1, *y.shape)) for y in parts], 0) for parts in zip(*passes, strict=True))
    if settings.layout:
        return transpose(history, (2, 1, 0, 3)), *(move_axis(state, 1, 0) for state in last)
    return move_axis(history, 1, 0), *last


@op("RNN", widen=True)
@forwards(_Settings)
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    def cell(step: _Step, h: Tensor) -> list[Tensor]:
        return [step.activate(0, *step.sums(h, 0, 1))]

    return _layer(cell, 1, ["Tanh"], [x, w, r, b, lengths, None], [initial_h], attributes)


@op("GRU", widen=True)
@forwards(_Settings)
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    def cell(step: _Step, h: Tensor) -> list[Tensor]:
        update, reset = (step.activate(0, total) for total in step.sums(h, 0, 2))
        memory = reset * step.recurrent(h, 2, 1) if linear_before_reset else step.recurrent(reset * h, 2, 1)
        return [(1 - update) * step.activate(1, step.gates(step.projected, 2) + memory) + update * h]

    return _layer(cell, 3, ["Sigmoid", "Tanh"], [x, w, r, b, lengths, None], [initial_h], attributes)


@op("LSTM", widen=True)
@forwards(_Settings)
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    def cell(step: _Step, h: Tensor, c: Tensor) -> list[Tensor]:
        sums = step.sums(h, 0, 4)  # ONNX's order is the input, output and forget gates, then the candidate.

        def gate(n: int, seen: Tensor) -> Tensor:
            peep = step.peepholes
            return step.activate(0, sums[n] if peep is None else sums[n] + step.gates(peep, n) * seen)

        admitted = gate(0, c)
        c = (1 - admitted if input_forget else gate(2, c)) * c + admitted * step.activate(1, sums[3])
        return [gate(1, c) * step.functions[2](c), c]

    inputs = [x, w, r, b, lengths, peepholes]
    return _layer(cell, 4, ["Sigmoid", "Tanh", "Tanh"], inputs, [initial_h, initial_c], attributes)
