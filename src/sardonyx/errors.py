"""The errors a user can catch. Names and message prefixes are ONNX Runtime's."""

from typing import ClassVar, Self, override


class Error(Exception):
    """The base of every error that Sardonyx raises about a model or a run."""

    code: ClassVar[int]
    status: ClassVar[str]

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    @override
    def __str__(self) -> str:
        return f"[ONNXRuntimeError] : {self.code} : {self.status} : {self.reason}"

    def at(self, place: str) -> Self:
        """Returns the same error, saying where it arose."""
        return type(self)(f"{place}: {self.reason}")


class Fail(Error):
    code, status = 1, "FAIL"


class InvalidArgument(Error):
    code, status = 2, "INVALID_ARGUMENT"


class NoSuchFile(Error):
    code, status = 3, "NO_SUCHFILE"


class RuntimeException(Error):
    code, status = 6, "RUNTIME_EXCEPTION"


class InvalidProtobuf(Error):
    code, status = 7, "INVALID_PROTOBUF"


class Unsupported(Error):
    """It is exported as `NotImplemented`, a name that would hide Python's constant here."""

    code, status = 9, "NOT_IMPLEMENTED"


# Tracebacks and pickles show it by its public name.
Unsupported.__name__ = Unsupported.__qualname__ = "NotImplemented"
Unsupported.__module__ = "sardonyx"


class InvalidGraph(Error):
    code, status = 10, "INVALID_GRAPH"


class EPFail(Error):
    """An execution provider failed. The CPU provider never raises it."""

    code, status = 11, "EP_FAIL"


def require(condition: bool, message: str) -> None:
    """Refuse operands that an operator is not defined for."""
    if not condition:
        raise InvalidArgument(message)


def axis_of(axis: int, rank: int) -> int:
    """Returns the axis counted from the front."""
    require(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
    return int(axis) % rank


def printable(text: str) -> str:
    """Escape line breaks and control characters, so that a name in a model cannot forge a log or steer a terminal."""
    return text if text.isprintable() else "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)
