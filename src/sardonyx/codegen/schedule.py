"""How a kernel is to be computed. Choosers make schedules from sizes and costs, and emitters only follow them."""

from dataclasses import dataclass, field, fields
from typing import override


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """Each kind of kernel adds its own fields. Any schedule is right at every size, and differs only in speed."""

    algorithm: str
    sizes: str = ""  # These are the sizes that it was chosen for, as the profile shows them.
    cycles: float = field(default=0, compare=False)  # This is the estimated time on one core, or 0 without one.

    @property
    def label(self) -> str:
        return f"{self.algorithm} {self.sizes}".strip()

    @override
    def __str__(self) -> str:
        """The fields of its own kind, but for those that are unset or not for display."""
        shown = ((x.name, getattr(self, x.name)) for x in fields(self)[len(fields(Schedule)) :] if x.repr)
        present = ((name, value) for name, value in shown if value is not False and value not in (None, ()))
        return " ".join(name if value is True else f"{name}={_text(value)}" for name, value in present)


def _text(value: object) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_text, value))}]"
    return f"({value.algorithm} {value})" if isinstance(value, Schedule) else str(value)
