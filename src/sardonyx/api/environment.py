"""What belongs to the process rather than to a session: providers and the log."""

import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

CPU_PROVIDER = "CPUExecutionProvider"
VERBOSE, INFO, WARNING, ERROR, FATAL = range(5)

_default_severity = WARNING


def get_available_providers() -> list[str]:
    """Only those that work on this machine."""
    return [CPU_PROVIDER]


def get_all_providers() -> list[str]:
    return [CPU_PROVIDER]


def get_device() -> str:
    return "CPU"


def choose_providers(providers: Sequence[Any] | None, provider_options: Sequence[Any] | None) -> list[str]:
    """Those that a session will use. As in ONNX Runtime, one that is not available is passed over with a warning."""
    if providers is not None and not isinstance(providers, Sequence):
        raise ValueError("`providers` must be a sequence")
    entries = [providers] if isinstance(providers, str) else list(providers or ())
    if entries and provider_options is not None:
        if not isinstance(provider_options, Sequence) or len(provider_options) != len(entries):
            raise ValueError("`provider_options` must be a sequence with an entry for each provider")
        entries = list(zip(entries, provider_options, strict=True))
    available = get_available_providers()
    for entry in entries:
        match entry:
            case str(name) | (str(name), Mapping()):
                if name not in available:
                    message = f"the provider {name!r} is not available, so it is left out: there are only {available}"
                    warnings.warn(message, stacklevel=3)
            case _:
                raise ValueError(f"a provider is a name, or a pair of a name and a dict of options, not {entry!r}")
    return available


def set_default_logger_severity(severity: int) -> None:
    """0 is verbose, 1 information, 2 warnings (the default), 3 errors and 4 fatal errors."""
    global _default_severity
    if not VERBOSE <= severity <= FATAL:
        raise RuntimeError(f"a log severity is between {VERBOSE} and {FATAL}, not {severity}")
    _default_severity = severity


def is_logged(severity: int, threshold: int) -> bool:
    """A negative `threshold` stands for the default."""
    return severity >= (threshold if threshold >= 0 else _default_severity)


def log(severity: int, threshold: int, logid: str, message: object) -> None:
    if is_logged(severity, threshold):
        print(f"[{'VIWEF'[severity]}:sardonyx:{logid}] {message}", file=sys.stderr)


def set_default_logger_verbosity(verbosity: int) -> None:
    """There is only one verbose level."""


def disable_telemetry_events() -> None:
    """Sardonyx sends nothing anywhere."""


def enable_telemetry_events() -> None:
    """Sardonyx sends nothing anywhere."""


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None) -> None:
    """There are no native libraries to load."""
