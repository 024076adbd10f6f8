"""Run a model in Ray's workers, for Ray Data and Ray Serve. It needs the `ray` extra."""

import contextlib
import copy
import functools
import hashlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

import ray
from filelock import FileLock

from .api.session import InferenceSession
from .cache import folder
from .errors import InvalidArgument
from .session.options import SessionOptions


class Predictor:
    """Maps a batch of columns, named as the model's inputs, to its `outputs` (all by default) and the other columns.

    `model` is a path that every node can read. Unless `options` sets a number of threads, there is one
    for each whole processor that Ray gave this worker.
    """

    def __init__(
        self, model: str | os.PathLike[str], outputs: Sequence[str] | None = None, options: SessionOptions | None = None
    ) -> None:
        options = copy.copy(options or SessionOptions())
        if options.intra_op_num_threads <= 0:
            options.intra_op_num_threads = _share_of_processors()
        self._turn = _turn_to_compile(model)
        self._load = functools.partial(InferenceSession, model, options)
        with self._turn:
            self.session = self._load()
            self.session.wait_for_cache()
        self._has_run = False
        self._inputs = {port.name for port in self.session.get_inputs()}
        self._outputs = list(outputs or (port.name for port in self.session.get_outputs()))

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        feed = {name: column for name, column in batch.items() if name in self._inputs}
        others = {name: column for name, column in batch.items() if name not in self._inputs}
        if clashes := others.keys() & self._outputs:
            raise InvalidArgument(f"the model's outputs would replace the columns {sorted(clashes)}: rename those")
        results = self.session.run(self._outputs, feed) if self._has_run else self._first_run(feed)
        return others | dict(zip(self._outputs, results, strict=True))

    def _first_run(self, feed: dict[str, Any]) -> list[Any]:
        with self._turn:
            if not self._has_run:
                self.session = self._load()  # A session sees only what the cache held when it was made.
            results = self.session.run(self._outputs, feed)
            self.session.wait_for_cache()
            self._has_run = True
        return results


def _turn_to_compile(model: str | os.PathLike[str]) -> contextlib.AbstractContextManager[Any]:
    """A node's workers load and first run a model one at a time, so that all but the first find it in the cache."""
    if folder.is_enabled():
        with contextlib.suppress(OSError):  # A session does without a folder that it cannot use.
            folder.make_private(folder.location())
            digest = hashlib.sha256(os.fsencode(model)).hexdigest()
            return FileLock(folder.location() / f"{digest}.lock")
    return contextlib.nullcontext()


def _share_of_processors() -> int:
    """Returns 0 outside a worker, which leaves the choice to the session."""
    if not ray.is_initialized() or (context := ray.get_runtime_context()).worker.mode != ray.WORKER_MODE:
        return 0
    return max(1, int(context.get_assigned_resources().get("CPU", 0)))
