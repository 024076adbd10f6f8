"""Load and run mutated models, each in a process of its own with guard pages and caps on memory and processor time.

PYTHONPATH=tests python tests/safety/fuzzing.py --count 20000 [--corpus FOLDER]
"""

import errno
import os
import resource
import signal
import sys
import traceback
import warnings
from collections import Counter
from pathlib import Path

import click
import numpy as np
import onnx
import pytest
from conftest import guard_pages
from mutation import Mutant
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases
from support import make_model, node, session

import sardonyx

MEMORY_CAP = 3 << 30
RAN, REFUSED, CAPPED, FAULTY = range(4)
OUTCOMES = {RAN: "ran", REFUSED: "refused", CAPPED: "reached the memory cap", -signal.SIGPROF: "reached the time cap"}


def seed(name, model, inputs):
    weights = {tensor.name for tensor in model.graph.initializer}
    names = [value.name for value in model.graph.input if value.name not in weights]
    plain = (numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in inputs)
    arrays = (np.asarray(x) if isinstance(x, np.generic) else x for x in plain)
    return name, model.SerializeToString(), dict(zip(names, arrays, strict=False))


def standard_seeds():
    """The onnx package's cases, in a group for each operator."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases()
    groups = {}
    for case in cases:
        nodes = case.model.graph.node
        group = groups.setdefault(nodes[0].op_type if len(nodes) == 1 else "", [])
        group.append(seed(case.name, case.model, case.data_sets[0][0]))
    return list(groups.values())


def corpus_seeds(folder):
    """The small models, as one group."""
    return [
        seed(path.parent.name, onnx.load(path), map(onnx.load_tensor, sorted(path.parent.glob("*_0/input_*.pb"))))
        for path in sorted(folder.glob("*/model.onnx"))
        if path.stat().st_size < 100_000
    ]


def attempt(mutant, rng):
    guard_pages.__wrapped__(pytest.MonkeyPatch(), rng)
    try:
        model = sardonyx.InferenceSession(mutant.data, sardonyx.SessionOptions(intra_op_num_threads=1))
        names = [port.name for port in model.get_inputs()]
        model.run(None, {name: mutant.feed.get(name) for name in names})
    except sardonyx.errors.Error:
        return REFUSED
    except Exception as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
            return CAPPED
        places = [f"{Path(x.filename).name}:{x.lineno}" for x in traceback.extract_tb(error.__traceback__)[-4:]]
        print(f"{type(error).__name__}: {str(error)[:200]!r} at {places}", flush=True)
        return FAULTY
    return RAN


def out_of_time(number, frame):
    print("time:", [f"{Path(x.filename).name}:{x.lineno}" for x in traceback.extract_stack(frame)[-6:]], flush=True)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def isolated(mutant, rng, seconds):
    """The exit code of a process that tries the mutant."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    outcome = FAULTY
    try:
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
        resource.setrlimit(resource.RLIMIT_AS, (2 * MEMORY_CAP, 2 * MEMORY_CAP))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_CPU, (seconds + 1, seconds + 1))  # for native code, which runs no handler
        signal.signal(signal.SIGPROF, out_of_time)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        outcome = attempt(mutant, rng)
    finally:
        os._exit(outcome)


def campaign(groups, numbers, seconds):
    """Yields each mutant's outcome and description."""
    x = np.ones(4, np.float32)
    session(make_model([node("Neg", "x")], {"x": x}), threads=1).run(None, {"x": x})  # so that children start warm
    for number in numbers:
        rng = np.random.default_rng(number)
        group = groups[rng.integers(len(groups))]
        name, model, feed = group[rng.integers(len(group))]
        mutant = Mutant(model, feed, rng)
        yield isolated(mutant, rng, seconds), f"{number} {name} {mutant.notes}"


@click.command()
@click.option("--first", default=0)
@click.option("--count", default=1000)
@click.option("--seconds", default=3, help="Processor time for each mutant.")
@click.option("--corpus", type=Path, help="Holds NAME/model.onnx and NAME/test_data_set_0/input_N.pb.")
def main(first, count, seconds, corpus):
    groups = standard_seeds() + ([corpus_seeds(corpus)] * 20 if corpus else [])
    totals = Counter()
    for code, description in campaign(groups, range(first, first + count), seconds):
        outcome = OUTCOMES.get(code, "reached the time cap" if code == -signal.SIGKILL else f"FAILED ({code})")
        totals[outcome] += 1
        if code not in (RAN, REFUSED):
            print(f"{outcome}: {description}", flush=True)
    print(dict(totals))
    sys.exit(any(outcome.startswith("FAILED") for outcome in totals))


if __name__ == "__main__":
    main()
