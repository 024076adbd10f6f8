"""Models whose shapes change with every request, from the Hugging Face hub or made here."""

from pathlib import Path

import numpy as np
import onnx

from .cases import Case, case_with, downloaded, exported, made
from .engines import runner


def _rng() -> np.random.Generator:
    return np.random.default_rng(0)


def minilm_path() -> Path:
    return downloaded("minilm", "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def sentences(batch: int, length: int) -> list[np.ndarray]:
    tokens = _rng().integers(1000, 30000, (batch, length))
    return [tokens, np.ones_like(tokens), np.zeros_like(tokens)]


def minilm() -> list[Case]:
    return [case_with(f"MiniLM, {batch} x 128 tokens", minilm_path(), sentences(batch, 128)) for batch in (1, 32)]


def vit_path() -> Path:
    return exported("vision_transformer")


def vit() -> list[Case]:
    return [case_with("ViT-B16", vit_path(), [_rng().standard_normal((1, 3, 224, 224), np.float32)])]


def piper() -> list[Case]:
    path = downloaded("piper", "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    without_noise = np.float32([0, 1, 0])
    return [
        case_with(
            "Piper, 100 phonemes", path, [_rng().integers(1, 100, (1, 100)), np.array([100]), without_noise], 1e-3
        )
    ]


def kokoro() -> list[Case]:
    """Its waveform is chaotic, so here it need only have the right length: see `python -m bench checks`."""
    path = downloaded("kokoro", "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
    style = _rng().standard_normal((1, 256), np.float32) / 10
    return [case_with("Kokoro, 40 phonemes", path, [_rng().integers(1, 150, (1, 40)), style, np.float32([1])], 2)]


def decoder_path() -> Path:
    return exported("decoder")


def decoding(new: int, past: int) -> list[np.ndarray]:
    """The cache is the model's own for `past` random tokens: random numbers would be ill-conditioned."""
    tokens, cache = _rng().integers(100, 40000, (1, past + new)), [np.zeros((1, 3, 0, 64), np.float32)] * 60
    if past:
        _, *cache = runner("onnxruntime", decoder_path())(decoding(past, 0))
    return [tokens[:, past:], np.ones_like(tokens), past + np.arange(new)[None], *cache]


def smollm() -> list[Case]:
    shapes = {"a prompt of 128": (128, 0), "1 token after 128": (1, 128), "1 token after 2048": (1, 2048)}
    return [case_with(f"SmolLM2, {name}", decoder_path(), decoding(*shape)) for name, shape in shapes.items()]


def recurrent() -> list[Case]:
    steps = [_rng().standard_normal((100, 1, 256), np.float32)]
    return [case_with(name.upper(), exported(name), steps) for name in ("lstm", "gru")]


def trees() -> list[Case]:
    from skl2onnx import to_onnx
    from sklearn.datasets import make_classification
    from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier

    x, y = make_classification(14000, 28, n_informative=20, random_state=0)
    x = x.astype(np.float32)
    models = {
        "Random forest": RandomForestClassifier(200, max_depth=12, random_state=0),
        "Gradient boosting": GradientBoostingClassifier(n_estimators=200, max_depth=6, max_features=8, random_state=0),
    }
    cases = []
    for name, model in models.items():

        def train(path: Path, model=model) -> None:
            onnx.save(to_onnx(model.fit(x[10000:], y[10000:]), x[:1], options={"zipmap": False}), path)

        cases += [case_with(f"{name}, {rows} x 28", made(name, train), [x[:rows]]) for rows in (1, 10000)]
    return cases


SUITES = {suite.__name__: suite for suite in (minilm, vit, piper, kokoro, smollm, recurrent, trees)}
