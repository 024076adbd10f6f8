"""Where a session's programs come from: the cache, or else the compiler, which is imported only then."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..cache import folder
from ..cache.model import CachedModel
from ..compiler.executable import Trace, Traced
from ..cpu import target
from ..cpu.machine import debug_level
from ..ports import Port
from ..runtime.compiling import compiling
from ..runtime.locks import Lock
from ..runtime.native import Settings, Timing
from . import subprograms
from .environment import INFO, VERBOSE, is_logged, log
from .options import SessionOptions

if TYPE_CHECKING:
    from .models import Source
    from .prepared import PreparedModel

CACHE_KEY = "sardonyx.cache_key"

# Every other option, configuration entry and variable of ours is taken to change programs.
_NOT_IN_KEY = {
    "intra_op_num_threads",
    "inter_op_num_threads",
    "enable_cpu_mem_arena",
    "enable_mem_pattern",
    "enable_profiling",
    "profile_file_prefix",
    "logid",
    "log_severity_level",
    "log_verbosity_level",
    "config",
    "transformers",
    "custom_operators",
    "session.intra_op.allow_spinning",
    "session.set_denormal_as_zero",
    "SARDONYX_CACHE",
    "SARDONYX_CACHE_DIR",
    "SARDONYX_CACHE_MB",
    "SARDONYX_DEBUG",
    "SARDONYX_TARGET",
}


class Supplier:
    def __init__(self, source: Source, options: SessionOptions, settings: Settings) -> None:
        self._options, self._settings = options, settings
        self._lock = Lock()
        self._prepared: PreparedModel | None = None
        self._usual: Trace | None = None
        self._cached: CachedModel | None = None
        self._refusal = "this session does not use the cache"
        if _may_be_cached(source, options):
            self._open_cache(Path(os.fsdecode(source)))
        interface = self._cached.interface if self._cached else None
        if interface is None:
            self._prepared = self._prepare(source)
            interface = self._prepared.interface
        self.interface = interface

    def _open_cache(self, path: Path) -> None:
        report = functools.partial(_report, self._options.log_severity_level, self._options.logid)
        try:
            key = _key(self._options), self._settings.device and self._settings.device.identity
            self._cached = CachedModel(path, key, _find_locations, report)
        except (OSError, ValueError) as error:  # the loader explains what is wrong with the model's own files
            self._refusal = str(error)
            report(f"not used: {error}")
            if isinstance(error, folder.NotPrivate):
                warnings.warn(f"the compile cache is not used: {error}", stacklevel=1)

    def wait_for_cache(self) -> str:
        return self._cached.wait() if self._cached else self._refusal

    @compiling()
    def _prepare(self, source: Source) -> PreparedModel:
        from .prepared import PreparedModel

        return PreparedModel(source, self._options, self._settings)

    @compiling()
    def tracing(self, ports: Sequence[Port]) -> Trace:
        """The compiler, for the model with these inputs."""
        with self._lock:
            if self._prepared is None:
                assert self._cached
                self._prepared = self._cached.reload(self._prepare)
            return self._prepared.tracing(ports)

    def usual(self, inputs: Sequence[Any] | None, profile: list[Timing] | None) -> Traced | None:
        """The `Trace` for runs that override no initialiser."""
        scale = None if inputs is None else sum(x.size for x in inputs if isinstance(x, np.ndarray))
        if self._cached and (stored := self._cached.take(scale)):
            return subprograms.revived(stored, self._settings), None
        if inputs is None and self._cached and self._cached.awaits_run:
            return None
        self._usual = self._usual or self.tracing(self.interface.inputs)
        traced = self._usual(inputs, profile)
        if traced and self._cached:
            subprograms.keep_stored(traced[0], functools.partial(self._cached.store, self.interface, scale))
        if traced and inputs is None and not self.interface.overridable:
            self._prepared = self._usual = None  # a program that needed no run serves every valid feed
        return traced


def _may_be_cached(source: Source, options: SessionOptions) -> bool:
    from_memory = isinstance(source, bytes) or options.initializers
    unnamed_code = (options.transformers or options.custom_operators) and not options.config.get(CACHE_KEY)
    observed = options.optimized_model_filepath or is_logged(VERBOSE, options.log_severity_level) or debug_level() > 1
    return folder.is_enabled() and not (from_memory or unnamed_code or observed)


def _report(threshold: int, logid: str, message: str) -> None:
    log(INFO, threshold, logid, f"compile cache: {message}")


def _key(options: SessionOptions) -> object:
    chosen = {option.name: getattr(options, option.name) for option in fields(options)}
    variables = {name: value for name, value in os.environ.items() if name.startswith("SARDONYX_")}
    groups = [
        sorted((name, _in_order(value)) for name, value in group.items() if name not in _NOT_IN_KEY)
        for group in (chosen, options.config, variables)
    ]
    processor = target.current_target()
    return groups, len(options.transformers), len(options.custom_operators), processor, processor.triple


def _in_order(value: object) -> object:
    return sorted(value.items()) if isinstance(value, dict) else value


def _find_locations(path: Path) -> Sequence[str]:
    from .external import external_locations

    return external_locations(path)
