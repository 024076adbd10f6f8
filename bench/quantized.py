"""Quantised models, each with the float32 model that it was made from."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from . import samples, sequences
from .cases import Case, case_with, downloaded, exported, made
from .engines import runner
from .samples import Samples


@dataclass(frozen=True)
class Pair:
    quantized: Case
    original: Case
    samples: Callable[[], Samples]  # on which their distance is measured


def _pair(name: str, path: Path, original: Path, inputs: list, make: Callable[[], Samples], counted=True) -> Pair:
    return Pair(replace(case_with(name, path, inputs), counted=counted), case_with(name, original, inputs), make)


def minilm_int8() -> list[Pair]:
    path = downloaded("minilm_int8", "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    inputs = sequences.sentences(1, 128)
    return [_pair("MiniLM, 1 x 128 tokens", path, sequences.minilm_path(), inputs, samples.minilm_sentences)]


def _classifiers(name: str, folder: str, original: Path, form: str, signed: bool) -> list[Pair]:
    """Without VNNI, ONNX Runtime's sums of 8-bit weights saturate, so its manual advises 7 bits: both are here."""
    from . import quantizers

    def pair(narrow: bool) -> Pair:
        def quantize(path: Path) -> None:
            feeds = ({"x": x} for [x] in samples.pictures(seed=1))
            quantizers.static(original, path, feeds, form, signed, per_channel=True, reduce_range=narrow)

        path = made(f"{folder}_7_bits" if narrow else folder, quantize)
        title = f"{name}, {form}" + (", 7-bit weights" if narrow else "")
        return _pair(title, path, original, samples.pictures()[0], samples.pictures, counted=not narrow)

    return [pair(narrow=False), pair(narrow=True)]


def resnet_qdq() -> list[Pair]:
    return _classifiers("ResNet-50", "resnet_qdq", exported("trained_resnet"), "QDQ", signed=True)


def mobilenet_qoperator() -> list[Pair]:
    return _classifiers("MobileNetV2", "mobilenet_qoperator", exported("trained_mobilenet"), "QOperator", signed=False)


def smollm_int4() -> list[Pair]:
    from . import quantizers

    original, empty_cache = sequences.decoder_path(), sequences.decoding(1, 0)[3:]
    path = made("smollm_int4", lambda path: quantizers.four_bits(original, path))

    def prompts() -> Samples:
        return samples.smollm_prompts(empty_cache)

    def steps() -> Samples:
        """The last token of each prompt, after the float32 model's cache for the others."""
        run = runner("onnxruntime", original, 1)
        return [
            [ids[:, -1:], mask, positions[:, -1:], *(part[:, :, :-1].copy() for part in cache)]
            for ids, mask, positions, *_ in prompts()
            for _, *cache in [run([ids, mask, positions, *empty_cache])]
        ]

    return [
        _pair("SmolLM2, 1 token after 128", path, original, sequences.decoding(1, 128), steps),
        _pair("SmolLM2, a prompt of 128", path, original, sequences.decoding(128, 0), prompts),
    ]


PAIRS = {make.__name__: make for make in (minilm_int8, resnet_qdq, mobilenet_qoperator, smollm_int4)}
