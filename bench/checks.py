"""What the sequence models must show besides their speed."""

import itertools
import math
import resource
import statistics
import time
from pathlib import Path

import click
import numpy as np
import onnx
from onnx import helper

from . import sequences
from .engines import in_a_fresh_process, runner
from .race import relative_error


def _resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def new_shapes() -> str:
    """MiniLM on lengths that it has not seen, each then repeated."""
    run, extra = runner("sardonyx", sequences.minilm_path()), []
    run(sequences.sentences(1, 200))
    for length in np.random.default_rng(0).permutation(np.arange(4, 129)):
        inputs, times = sequences.sentences(1, length), []
        for _ in range(2):
            began = time.perf_counter()
            run(inputs)
            times.append(time.perf_counter() - began)
        extra.append(times[0] - times[1])
    return f"a new length costs {statistics.median(extra) * 1e3:.2f} ms more than a repeated one (median)"


def many_shapes() -> str:
    """One attention layer with three free sizes: MiniLM's 10,000 smallest shapes hold 7.7 million tokens."""
    model = _attention(["batch", 2, "queries", 16], ["batch", 2, "keys", 16])
    run, marks = runner("sardonyx", model.SerializeToString()), []
    shapes = np.random.default_rng(0).permutation(list(np.ndindex(4, 50, 50))) + np.array([1, 2, 2])
    for number, (batch, queries, keys) in enumerate(shapes):
        run([np.ones((batch, 2, n, 16), np.float32) for n in (queries, keys, keys)])
        if number in (1000, len(shapes) - 1):
            marks.append(_resident_megabytes())
    return f"memory grows by {marks[1] - marks[0]:.1f} MB from the 1,000th shape to the 10,000th"


def many_minilm_shapes() -> str:
    """Its 1,000 smallest, which hold 100,000 tokens. The largest goes first, so that the arena need not grow."""
    run, marks = runner("sardonyx", sequences.minilm_path()), []
    *shapes, largest = sorted(itertools.product(range(1, 200), repeat=2), key=math.prod)[:1000]
    for number, shape in enumerate([largest, *np.random.default_rng(0).permutation(shapes)], 1):
        run(sequences.sentences(*shape))
        if number in (250, 1000):
            marks.append(_resident_megabytes())
    return f"MiniLM's memory grows by {marks[1] - marks[0]:.1f} MB from the 250th shape to the 1,000th"


def _attention(queries: list, keys: list) -> onnx.ModelProto:
    shapes = {"q": queries, "k": keys, "v": keys}
    inputs = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in shapes.items()]
    nodes = [helper.make_node("Attention", list(shapes), ["y"], is_causal=1)]
    graph = helper.make_graph(nodes, "attention", inputs, [onnx.ValueInfoProto(name="y")])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)])


def attention_memory() -> str:
    """Causal attention with 12 heads of 64. At 8,192 tokens its scores alone would take 3,221 MB."""
    run, grown = runner("sardonyx", _attention(*[[1, 12, "length", 64]] * 2).SerializeToString()), {}
    run([np.ones((1, 12, 128, 64), np.float32)] * 3)
    before = _resident_megabytes()
    for length in 1024, 2048, 4096, 8192:
        held = run([np.ones((1, 12, length, 64), np.float32)] * 3)
        grown[length] = round(_resident_megabytes() - before)
        del held
    return f"attention's memory in MB, output included, by length: {grown}"


def greedy_tokens() -> str:
    def generate(engine: str) -> list[int]:
        run, tokens = runner(engine, sequences.decoder_path()), []
        new, cache = (
            np.array([[1, 4093, 198, 1780, 314, 260, 3575, 282, 4649, 47, 2, 198]]),
            sequences.decoding(1, 0)[3:],
        )
        for _ in range(64):
            past, count = cache[0].shape[2], new.shape[1]
            logits, *cache = run([new, np.ones((1, past + count), np.int64), past + np.arange(count)[None], *cache])
            new = logits[:, -1:].argmax(-1)
            tokens.append(new.item())
        return tokens

    same = sum(a == b for a, b in zip(generate("sardonyx"), generate("onnxruntime"), strict=True))
    return f"SmolLM2 gives ONNX Runtime's token at {same} of 64 greedy steps"


def kokoro_halves() -> str:
    """Its waveform is chaotic in the phase of its harmonic source, so each side of that is compared on its own."""
    [case] = sequences.kokoro()
    model, inputs = onnx.load(case.path), case.inputs()
    producers = {name: node for node in model.graph.node for name in node.output}
    noise = next(node for node in model.graph.node if node.op_type == "Conv" and "noise_convs" in node.name)
    source = noise.input[0]
    pitch = next(node.output[0] for node in model.graph.node if node.op_type == "Conv" and "F0_proj" in node.name)
    durations = next(node.output[0] for node in model.graph.node if node.op_type == "Round")
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in (source, pitch, durations))
    ours, theirs = (runner(engine, model.SerializeToString())(inputs) for engine in ("sardonyx", "onnxruntime"))

    del model.graph.output[1:]
    model.graph.node.remove(producers[source])
    model.graph.input.append(helper.make_tensor_value_info(source, onnx.TensorProto.FLOAT, None))
    [waveform] = runner("sardonyx", model.SerializeToString())([*inputs, theirs[1]])
    errors = relative_error(ours[2], theirs[2]), relative_error(waveform, theirs[0])
    equal = "equal" if np.array_equal(ours[3], theirs[3]) else "DIFFERENT"
    return "Kokoro's durations are {}; the error is {:.0e} up to its harmonic source and {:.0e} after".format(
        equal, *errors
    )


CHECKS = {
    check.__name__: check
    for check in (new_shapes, many_shapes, many_minilm_shapes, attention_memory, greedy_tokens, kokoro_halves)
}


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(CHECKS)))
def checks(names: tuple[str, ...]) -> None:
    """New shapes, attention's memory, greedy tokens, and Kokoro on each side of its chaotic part."""
    for name in names or CHECKS:
        print(in_a_fresh_process(CHECKS[name]), flush=True)
