"""Where a session's programs come from: the cache, or else the compiler, which is imported only then."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..cache import folder, lifetime
from ..cache.identity import file_at, file_digests
from ..cache.model import CachedModel
from ..errors import Error, Fail, RuntimeException
from ..image import OWN_FILE, ModelImage
from ..llvm.toolchain import debug_level
from ..ports import Port
from ..processors import target
from ..runtime.executable import Trace, Traced
from ..runtime.program import Program
from ..runtime.segment import Settings, Timing
from ..runtime.system import pages
from ..runtime.system.compiling import compiling
from ..runtime.system.locks import Lock
from ..runtime.system.mapping import evict
from . import subprograms
from .environment import INFO, VERBOSE, is_logged
from .options import SessionOptions

if TYPE_CHECKING:
    from ..codegen.backend import Backend
    from ..graph.files import Source
    from .prepared import PreparedModel

CACHE_KEY = "sardonyx.cache_key"
CACHE_KEEP = "sardonyx.cache_keep"
_WORTH_COLLECTING = 4 << 20  # bytes of weights

# Every other option, configuration entry and SARDONYX_ variable is assumed to change the compiled program.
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
    CACHE_KEEP,
    "SARDONYX_CACHE",
    "SARDONYX_CACHE_DIR",
    "SARDONYX_CACHE_MB",
    "SARDONYX_DEBUG",
    "SARDONYX_TARGET",
}


class ProgramSource:
    def __init__(self, source: Source, options: SessionOptions, settings: Settings) -> None:
        self._source = source if isinstance(source, bytes) else Path(os.fsdecode(source)).absolute()
        self._options, self._settings = options, settings
        self._lock = Lock()
        self._image: ModelImage | None = None
        self._backend: Backend | None = None
        self._prepared: PreparedModel | None = None
        self._usual: Trace | None = None
        self._cached: CachedModel | None = None
        self._refusal = "this session does not use the cache"
        self._has_compiled = False
        if isinstance(self._source, Path) and _may_be_cached(options):
            self._open_cache(self._source)
        self._stamps: dict[str, lifetime.Owner] = {}
        interface = self._cached.interface if self._cached else None
        if interface is None:
            image = _read_image(source)
            with contextlib.suppress(OSError):  # A pipe cannot be read again.
                self._stamps = self._stamped({OWN_FILE, *(extent.location for extent in image.extents)})
            interface = self._prepare(image).interface
        self.interface = interface

    def _stamped(self, locations: Iterable[str]) -> dict[str, lifetime.Owner]:
        model = self._source
        return {x: lifetime.owner_of([file_at(model, x)]) for x in locations} if isinstance(model, Path) else {}

    @functools.cached_property
    def digests(self) -> dict[str, str]:
        """Returns the digests of the model's files as they were loaded. Without the cache, few sessions need them."""
        if self._cached or isinstance(self._source, bytes):
            return self._cached.digests if self._cached else {}
        with contextlib.suppress(OSError):
            digests = file_digests(self._source, self._stamps)
            if self._stamped(self._stamps) == self._stamps:
                return digests
        raise changed(self._source)

    def _open_cache(self, path: Path) -> None:
        options = self._options  # The cache keeps `report`, which must not keep this object alive.

        def report(message: str) -> None:
            options.log(INFO, f"compile cache: {message}")

        try:
            key = _key(options), self._settings.device and self._settings.device.identity
            self._cached = CachedModel(path, key, _find_locations, report, options.config.get(CACHE_KEEP) == "1")
        except (OSError, ValueError, RuntimeException) as error:  # The loader explains a fault in the model's files.
            self._refusal = str(error)
            report(f"not used: {error}")
            if isinstance(error, folder.NotPrivate):
                warnings.warn(f"the compile cache is not used: {error}", stacklevel=1)

    def wait_for_cache(self) -> str:
        return self._cached.wait() if self._cached else self._refusal

    @compiling()
    def _prepare(self, image: ModelImage) -> PreparedModel:
        from .prepared import PreparedModel, new_backend

        self._image, self._backend = image, self._backend or new_backend(self._options, self._settings)
        self._prepared = PreparedModel(self._source, image, self._options, self._settings, self._backend)
        return self._prepared

    def _original(self) -> ModelImage:
        """Returns the model as the session first read it. The files are read again only if the cache was damaged."""
        if isinstance(self._source, bytes):
            return _read_image(self._source)
        if image := self._image or (self._cached and self._cached.image()):
            return image
        with contextlib.suppress(OSError, Error):
            image = _read_image(self._source)
            if file_digests(self._source, self.digests) == self.digests:
                return image
        raise changed(self._source)

    @compiling()
    def tracing(self, ports: Sequence[Port]) -> Trace:
        """Returns the compiler for the model with these inputs."""
        with self._lock:
            return (self._prepared or self._prepare(self._original())).tracing(ports)

    def usual(self, inputs: Sequence[Any] | None, profile: list[Timing] | None) -> Traced | None:
        """Take from the cache, or else compile, a program for runs that override no initialiser."""
        scale = None if inputs is None else sum(x.size for x in inputs if isinstance(x, np.ndarray))
        if self._cached and (stored := self._cached.take(scale)):
            return subprograms.revived(stored, self._settings), None
        if inputs is None and self._cached and self._cached.awaits_run:
            return None
        self._usual = self._usual or self.tracing(self.interface.inputs)
        if traced := self._usual(inputs, profile):
            assert self._image
            if self._cached:
                store = functools.partial(self._cached.store, self.interface, self._image, scale)
                subprograms.Recorder(traced[0], store).store()
            self._release_graph(traced[0].program, needed_run=inputs is not None)
        return traced

    def _release_graph(self, program: Program, needed_run: bool) -> None:
        """Most sessions compile once, so the graph is then dropped, and loaded again if another variant is needed."""
        assert self._image
        options, size = self._options, len(self._image.skeleton) + sum(map(len, self._image.blocks))
        evict(self._image.skeleton, *self._image.blocks)
        repeatable = not (options.transformers or options.initializers or _is_observed(options))
        likely_last = repeatable and not self._has_compiled and not subprograms.has_any(program)
        self._has_compiled = True
        if not self.interface.overridable and (likely_last or not needed_run):
            self._prepared = self._usual = None
            # A program that needed no run serves every valid feed, but a declared scalar may come in any shape.
            serves_all = not needed_run and all(port.shape != () for port in self.interface.inputs)
            if isinstance(self._source, bytes) or serves_all:
                self._image = None
        if size >= _WORTH_COLLECTING:  # Compiling leaves cycles, and the collector counts objects, not their bytes.
            gc.collect()
            pages.trim()


def changed(path: object) -> Fail:
    return Fail(f"{str(path)!r} or its external data has changed since the session was made: make a new session")


def _is_observed(options: SessionOptions) -> bool:
    """Returns whether the user asked to see the compilation, which must then happen exactly once."""
    return bool(options.optimized_model_filepath) or is_logged(VERBOSE, options.log_severity_level) or debug_level() > 1


def _may_be_cached(options: SessionOptions) -> bool:
    unnamed_code = (options.transformers or options.custom_operators) and not options.config.get(CACHE_KEY)
    return folder.is_enabled() and not (options.initializers or unnamed_code or _is_observed(options))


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


@compiling()
def _read_image(source: Source) -> ModelImage:
    from ..graph.files import read_image

    return read_image(source)


@compiling()
def _find_locations(path: Path) -> Sequence[str]:
    from ..graph.files import external_locations

    return external_locations(path)
