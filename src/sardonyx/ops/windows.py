"""The geometry that convolution and pooling share."""

from collections.abc import Sequence

from ..errors import InvalidArgument, Unsupported
from ..plan import guards
from ..plan.contraction import Window
from ..plan.expr import require
from ..plan.index import Index, ceil_div, maximum, minimum


def sliding_window(
    space: Sequence[Index],
    kernel: Sequence[int],
    auto_pad: str,
    pads: Sequence[int] | None,
    strides: Sequence[int] | None,
    dilations: Sequence[int] | None,
    ceil_mode: int = 0,
) -> tuple[Window, list[Index]]:
    """The window over an input of these spatial sizes, and the padding behind each axis."""
    rank = len(space)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pads = pads if pads and auto_pad in ("NOTSET", "") else [0] * 2 * rank
    require(
        rank > 0 and len(kernel) == len(strides) == len(dilations) == len(pads) / 2 == rank,
        f"its window does not have {rank} axes",
    )
    require(
        min(*kernel, *strides, *dilations) > 0 and min(pads) >= 0,
        "its kernel, strides and dilations must be positive, and no pad negative",
    )
    if auto_pad not in ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise Unsupported(f"auto_pad {auto_pad!r} is not supported")
    before: list[Index] = list(pads[:rank])
    after: list[Index] = list(pads[rank:])
    output = []
    for axis, (size, stride) in enumerate(zip(space, strides, strict=True)):
        span = (kernel[axis] - 1) * dilations[axis] + 1
        if auto_pad.startswith("SAME"):
            count = ceil_div(size, stride)
            padding = maximum((count - 1) * stride + span - size, 0)
            before[axis] = (padding + (auto_pad == "SAME_LOWER")) // 2
            after[axis] = padding - before[axis]
        else:
            room = size + before[axis] + after[axis] - span
            count = (ceil_div(room, stride) if ceil_mode else room // stride) + 1
            if ceil_mode:  # the last window must start before the padding behind
                count = minimum(count, ceil_div(size + before[axis], stride))
            if guards.less(count, 1) and not guards.equal(size, 0):
                raise InvalidArgument(f"a window of {list(kernel)} does not fit in an input of {guards.show(space)}")
        output.append(0 if guards.less(count, 0) else count)
    return Window(tuple(kernel), tuple(strides), tuple(dilations), tuple(before), tuple(output)), after
