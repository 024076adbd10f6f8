"""What belongs to the process rather than to a session: providers and the log."""

import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from ..cuda import open_device
from ..errors import EPFail, InvalidArgument

CPU_PROVIDER, CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"
VERBOSE, INFO, WARNING, ERROR, FATAL = range(5)

_default_severity = WARNING


def get_available_providers() -> list[str]:
    """Returns only the providers that work on this machine."""
    try:
        open_device(0)
    except EPFail:
        return [CPU_PROVIDER]
    return get_all_providers()


def get_all_providers() -> list[str]:
    return [CUDA_PROVIDER, CPU_PROVIDER]


def get_device() -> str:
    return "GPU" if CUDA_PROVIDER in get_available_providers() else "CPU"


def choose_providers(
    providers: Sequence[Any] | None, provider_options: Sequence[Any] | None, forgiving: bool = False
) -> dict[str, dict[str, str]]:
    """Returns a session's providers with their options. Any that are listed after the CPU's are never used.

    As in ONNX Runtime, an unavailable provider is skipped with a warning, and so are malformed arguments if
    `forgiving`. But CUDA falls back only if the CPU provider was asked for too, or if `onnxruntime` is aliased.
    """
    try:
        entries = _entries(providers, provider_options)
    except ValueError as error:
        if not forgiving:
            raise
        warnings.warn(f"the session runs on the CPU, since {error}", stacklevel=3)
        entries = {}
    is_aliased = hasattr(sys.modules.get("onnxruntime"), "__sardonyx_version__")
    chosen: dict[str, dict[str, str]] = {}
    for position, (name, options) in enumerate(entries.items()):
        problem = None if name in get_all_providers() else f"there are only {get_all_providers()}"
        if name == CUDA_PROVIDER and CPU_PROVIDER not in list(entries)[:position]:
            try:
                open_device(number := _device_number(options))
                chosen[name] = {"device_id": str(number)}
            except (EPFail, InvalidArgument) as error:
                if CPU_PROVIDER not in entries and not is_aliased:
                    raise error.at(f"{name} is not available") from None
                problem = error.reason
        if problem:
            warnings.warn(f"the provider {name!r} is not available, so it is left out: {problem}", stacklevel=3)
    return chosen | {CPU_PROVIDER: {}}


def _entries(providers: Sequence[Any] | None, provider_options: Sequence[Any] | None) -> dict[str, Mapping[Any, Any]]:
    if providers is not None and not isinstance(providers, Sequence):
        raise ValueError("`providers` must be a sequence")
    entries = [providers] if isinstance(providers, str) else list(providers or ())
    if entries and provider_options is not None:
        if not isinstance(provider_options, Sequence) or len(provider_options) != len(entries):
            raise ValueError("`provider_options` must be a sequence with an entry for each provider")
        entries = list(zip(entries, provider_options, strict=True))
    found: dict[str, Mapping[Any, Any]] = {}
    for entry in entries:
        match entry:
            case str(name):
                found.setdefault(name, {})
            case (str(name), Mapping() as options):
                found.setdefault(name, options)
            case _:
                raise ValueError(f"a provider is a name, or a pair of a name and a dict of options, not {entry!r}")
    return found


def _device_number(options: Mapping[Any, Any]) -> int:
    text = str(options.get("device_id", 0))
    if not text.isdecimal():
        raise InvalidArgument(f"device_id must be the number of a CUDA device, not {text!r}")
    return int(text)


def set_default_logger_severity(severity: int) -> None:
    """0 is verbose, 1 information, 2 warnings (the default), 3 errors and 4 fatal errors."""
    global _default_severity
    if not VERBOSE <= severity <= FATAL:
        raise RuntimeError(f"a log severity is between {VERBOSE} and {FATAL}, not {severity}")
    _default_severity = severity


def is_logged(severity: int, threshold: int) -> bool:
    """A negative `threshold` stands for the default."""
    return severity >= (threshold if threshold >= 0 else _default_severity)


def set_default_logger_verbosity(verbosity: int) -> None:
    """There is only one verbose level."""


def disable_telemetry_events() -> None:
    """Sardonyx sends nothing anywhere."""


def enable_telemetry_events() -> None:
    """Sardonyx sends nothing anywhere."""


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None) -> None:
    """There are no native libraries to load: the CUDA provider needs only the driver."""
