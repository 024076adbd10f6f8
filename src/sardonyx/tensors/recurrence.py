"""A state that is advanced step by step inside one native call, as in a recurrent layer."""

from collections.abc import Callable, Sequence

from ..symbolic import guards
from .tensor import Tensor, ancestry


class Recurrence(Tensor):
    """The stack of `initial` and each `step(state, *rows)` after it. `rows` run along the first axis of `scanned`.

    The caller has checked that those axes are equal and not empty. A step may hold no recurrence of its own.
    `body` computes `result` from the placeholders `state` and `rows`.
    """

    def __init__(self, initial: Tensor, scanned: Sequence[Tensor], step: Callable[..., Tensor]) -> None:
        self.initial, self.scanned, self.steps = initial, tuple(scanned), scanned[0].shape[0]
        self.state, self.rows = Tensor(initial.shape, initial.dtype), [Tensor(x.shape[1:], x.dtype) for x in scanned]
        self.result = step(self.state, *self.rows)
        assert guards.same_shape(self.result.shape, initial.shape), "a step keeps the state's shape"
        changing = {self.state, *self.rows}
        self.body: list[Tensor] = []
        for tensor in ancestry([self.result], stop=lambda x: x.serial <= self.state.serial):
            if not changing.isdisjoint(tensor.sources):
                changing.add(tensor)
                self.body.append(tensor)
        fixed = [x for x in (self.result, *(x for tensor in self.body for x in tensor.sources)) if x not in changing]
        self.sources = tuple(dict.fromkeys([initial, *scanned, *fixed]))
        super().__init__((self.steps + 1, *initial.shape), initial.dtype)
