"""The session: ONNX Runtime's interface to a loaded model."""

import contextlib
import copy
import functools
import os
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, override

from ..errors import Error, InvalidArgument
from ..ports import ModelMetadata, Port
from ..runtime.interpreter import HOST_LABEL, detach
from ..runtime.segment import Timing
from ..session.environment import CUDA_PROVIDER, ERROR, INFO, VERBOSE, choose_providers
from ..session.options import RunOptions, SessionOptions
from ..session.profiling import ChromeTrace
from ..session.program_source import changed
from ..session.runner import Runner
from ..session.values import OrtValue
from .binding import IOBinding


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


class InferenceSession:
    """Loads a model from a path or bytes. Any number of threads may run it at once.

    Packages subclass it and read `_model_path`, `_providers` and `_provider_options`, so other state is name-mangled.
    """

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Sequence[str | tuple[str, dict[Any, Any]]] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        *,
        enable_fallback: int = 1,
        **_: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | os.PathLike | bytes):
            raise TypeError(f"a model is given as a path or as bytes, not as {type(path_or_bytes).__name__}")
        if sess_options and not isinstance(sess_options, SessionOptions):
            raise TypeError(f"sess_options must be a SessionOptions, not {type(sess_options).__name__}")
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._sess_options = SessionOptions.copy(sess_options or SessionOptions())
        self.__load(path_or_bytes, choose_providers(providers, provider_options, int(enable_fallback) == 1))

    def __load(
        self,
        source: str | os.PathLike[str] | bytes,
        providers: dict[str, dict[str, str]],
        digests: Mapping[str, str] | None = None,
    ) -> None:
        """A model that is loaded again must have the `digests` that it had."""
        options = self._sess_options
        self.__source: Path | bytes = source if isinstance(source, bytes) else Path(source).absolute()
        trace = ChromeTrace(options.profile_file_prefix) if options.enable_profiling else None
        start, card = time.monotonic(), providers.get(CUDA_PROVIDER)
        runner = Runner(source, options.copy(), int(card["device_id"]) if card else None)
        if digests and digests != runner.program_source.digests:
            raise changed(self.__source)
        self.__runner = runner
        self.__trace, self._providers, self._provider_options = trace, list(providers), providers
        self.__positions = {port.name: position for position, port in enumerate(self.__runner.outputs)}
        self.__keeps_memory = options.enable_cpu_mem_arena
        if self.__trace:
            self.__trace.add_phase("session_initialization", start)
            self.__save_trace = weakref.finalize(self, self.__trace.save)  # This saves at most once.
        options.log(INFO, f"session created in {time.monotonic() - start:.3f} s")

    @override
    def __getstate__(self) -> tuple[Path | bytes, Mapping[str, str], dict[str, Any]]:
        """A pickle holds the model's bytes or full path and the options, from which the copy loads it again."""
        public = {name: value for name, value in vars(self).items() if not name.startswith("_InferenceSession__")}
        return self.__source, self.__runner.program_source.digests, public

    def __setstate__(self, state: tuple[Path | bytes, Mapping[str, str], Mapping[str, Any]]) -> None:
        source, digests, public = state
        vars(self).update(public)
        self._sess_options = self._sess_options.copy()
        self._sess_options.optimized_model_filepath = ""
        self.__load(source, self._provider_options, digests)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """Returns the named outputs, or all of them, as new arrays that belong to the caller."""
        if run_options is not None or self.__trace is not None or not self.__keeps_memory:
            return self.__run(output_names, input_feed, {}, run_options)
        if not output_names:
            return self.__runner.run(input_feed)
        positions = self.__find(output_names)
        return _select(self.__runner.run(input_feed), positions)

    def __find(self, names: Sequence[str]) -> list[int]:
        for name in names:
            if not isinstance(name, str) or isinstance(names, str):
                raise TypeError(f"output_names must be a list of strings, not {names!r}")
            if name not in self.__positions:
                raise InvalidArgument(f"the model has no output {name!r}: its outputs are {list(self.__positions)}")
        return [self.__positions[name] for name in names]

    def __run(
        self, names: Sequence[str] | None, feed: Mapping[str, Any], into: Mapping[str, Any], options: RunOptions | None
    ) -> list[Any]:
        if not isinstance(options, RunOptions | None):
            raise TypeError(f"run_options must be a RunOptions, not {type(options).__name__}")
        runner, trace, start = self.__runner, self.__trace, time.monotonic()
        positions = self.__find(names) if names else None
        releases = (options is not None and options.shrinks_arena(runner.card)) or not self.__keeps_memory
        targets = [into.get(port.name) for port in runner.outputs] if into else None
        profile: list[Timing] | None = [] if trace else None
        try:
            with options.cancellation.governing() if options else contextlib.nullcontext():
                outputs = (runner.run_bound if into else runner.run)(feed, profile, targets)
        finally:
            if releases:
                runner.release_memory()
        if trace:
            trace.add_kernels(profile or ())
            trace.add_phase("model_run", start)
        if options and options.log_severity_level == VERBOSE:
            options.log(VERBOSE, f"run took {(time.monotonic() - start) * 1e3:.3f} ms")
        return outputs if positions is None else _select(outputs, positions)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Return at once. Another thread then calls `callback(outputs, user_data, error_message_or_empty)`."""
        self.__runner.require_inputs(input_feed)
        names, feed = list(output_names or ()), dict(input_feed)

        def work() -> None:
            try:
                outputs, message = self.__run(names, feed, {}, run_options), ""
            except Exception as error:
                outputs, message = [], str(error) or repr(error)
            try:
                callback(outputs, user_data, message)
            except Exception as error:
                self._sess_options.log(ERROR, f"the callback of run_async raised {error!r}")

        _background(os.getpid()).submit(work)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        feed = {name: value.contents for name, value in input_dict_ort_values.items()}
        return list(map(OrtValue, self.__run(output_names, feed, {}, run_options)))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if iobinding.session is not self:
            raise ValueError("an IOBinding can only be used with the session that made it")
        try:
            iobinding.fill(functools.partial(self.__run, options=run_options))
        except (Error, ValueError) as error:
            raise RuntimeError(f"Error in execution: {error}") from error

    def profile_kernels(self, input_feed: Mapping[str, Any]) -> list[Timing]:
        """Run once, and time each generated kernel."""
        timings: list[Timing] = []
        self.__runner.run(input_feed, timings)
        return [timing for timing in timings if timing.label != HOST_LABEL]

    def wait_for_cache(self) -> str:
        """Wait until what has been compiled is in the cache. The result is "", or the reason why it is not."""
        return self.__runner.program_source.wait_for_cache()

    def end_profiling(self) -> str:
        """Write the Chrome trace and return its path, or "" if none is being taken."""
        trace, self.__trace = self.__trace, None
        return (self.__save_trace() or "") if trace else ""

    def get_profiling_start_time_ns(self) -> int:
        return self.__trace.start_time_ns if self.__trace else 0

    def get_inputs(self) -> list[NodeArg]:
        return _node_args(self.__runner.inputs.values())

    def get_outputs(self) -> list[NodeArg]:
        return _node_args(self.__runner.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return _node_args(self.__runner.overridable.values())

    def get_modelmeta(self) -> ModelMetadata:
        return copy.deepcopy(self.__runner.program_source.interface.metadata)

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return self._providers

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return self._provider_options

    def set_providers(
        self, providers: Sequence[Any] | None = None, provider_options: Sequence[dict[Any, Any]] | None = None
    ) -> None:
        """Load the model again if the providers differ from those in use."""
        if (chosen := choose_providers(providers, provider_options)) != self._provider_options:
            self.__load(self.__source, chosen, self.__runner.program_source.digests)

    def disable_fallback(self) -> None:
        """A run never moves to another provider."""

    def enable_fallback(self) -> None:
        """There is no provider below the CPU."""


def _select(outputs: list[Any], positions: list[int]) -> list[Any]:
    """An output that is asked for twice is copied, so that no two results share memory."""
    chosen, taken = [], set()
    for position in positions:
        chosen.append(detach(outputs[position]) if position in taken else outputs[position])
        taken.add(position)
    return chosen


def _node_args(ports: Iterable[Port]) -> list[NodeArg]:
    return [NodeArg(port.name, port.type, list(port.shape or ())) for port in ports]


@functools.cache
def _background(process: int) -> ThreadPoolExecutor:
    """Returns a pool for each process, since a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(thread_name_prefix="sardonyx-async")
