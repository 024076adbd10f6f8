"""Programs on published packages that know only `import onnxruntime`. One runs in each process, on either engine.

Each loads its model and returns the work, whose results are arrays by name.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

type Work = Callable[[], dict[str, np.ndarray]]

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SENTENCES = [
    "A compiler turns the whole model into machine code.",
    "Sardonyx is a banded stone.",
    "She sells sea shells by the sea shore, and the shells that she sells are surely sea shells.",
    "Hello!",
]


def fastembed(folder: Path) -> Work:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    TextEmbedding.add_custom_model("minilm", PoolingType.MEAN, True, ModelSource(hf="Xenova/all-MiniLM-L6-v2"), 384)
    model = TextEmbedding("minilm", specific_model_path=str(folder))
    return lambda: {
        "documents": np.stack(list(model.embed(SENTENCES * 8, batch_size=12))),
        "query": np.stack(list(model.query_embed("Which stone has bands?"))),
    }


def piper(folder: Path) -> Work:
    from piper import PiperVoice, SynthesisConfig

    voice = PiperVoice.load(folder / VOICE)
    without_noise = SynthesisConfig(noise_scale=0, noise_w_scale=0)
    return lambda: {
        f"sentence {number}": chunk.audio_float_array
        for number, chunk in enumerate(voice.synthesize(" ".join(SENTENCES), without_noise))
    }


def magika(_: Path) -> Work:
    from magika import Magika

    model = Magika()
    files = [Path(argparse.__file__), Path(json.__file__), Path(sys.executable).resolve()]
    texts = [json.dumps({"sentences": SENTENCES}), "".join(f"<html><p>{line}</p></html>\n" for line in SENTENCES)]

    def work() -> dict[str, np.ndarray]:
        found = [*model.identify_paths(files), *(model.identify_bytes(text.encode()) for text in texts)]
        return {"labels": np.array([str(r.output.label) for r in found]), "scores": np.array([r.score for r in found])}

    return work


def optimum_features(folder: Path) -> Work:
    from optimum.onnxruntime import ORTModelForFeatureExtraction
    from transformers import AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(folder)(SENTENCES, padding=True, return_tensors="pt")
    load = partial(ORTModelForFeatureExtraction.from_pretrained, folder, subfolder="onnx", file_name="model.onnx")
    models = {"plain": load(), "bound": load(use_io_binding=True)}
    return lambda: {name: model(**tokens).last_hidden_state.numpy() for name, model in models.items()}


def optimum_exported(kind: str, folder: Path) -> Work:
    """The classes that generate do so through a cache of keys and values. Each runs with and without bound memory."""
    import optimum.onnxruntime
    import torch

    load = partial(getattr(optimum.onnxruntime, f"ORTModelFor{kind}").from_pretrained, folder)
    models = {"plain": load(use_io_binding=False), "bound": load(use_io_binding=True)}
    ids = torch.tensor(np.random.default_rng(0).integers(3, 100, (2, 7)))
    tokens = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    greedy = {"min_new_tokens": 8, "max_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}

    def logits(model) -> torch.Tensor:
        return torch.stack(model.generate(**tokens, **greedy).logits) if kind.endswith("LM") else model(**tokens).logits

    return lambda: {name: logits(model).numpy() for name, model in models.items()}


PROGRAMS: dict[str, Callable[[Path], Work]] = {
    "fastembed": fastembed,
    "piper": piper,
    "magika": magika,
    "optimum-features": optimum_features,
    "optimum-classifier": partial(optimum_exported, "SequenceClassification"),
    "optimum-decoder": partial(optimum_exported, "CausalLM"),
    "optimum-seq2seq": partial(optimum_exported, "Seq2SeqLM"),
}


def export(name: str, folder: str) -> None:
    """A small seeded network of a real architecture, through optimum's own exporter."""
    import torch
    import transformers as t
    from optimum.utils import NormalizedConfig

    # The exporter keeps these partial functions on its classes, where from Python 3.14 they would bind as methods.
    with_args = NormalizedConfig.with_args.__func__
    NormalizedConfig.with_args = classmethod(lambda *args, **kwargs: staticmethod(with_args(*args, **kwargs)))
    from optimum.exporters.onnx import onnx_export_from_model

    torch.manual_seed(0)
    sizes = {"vocab_size": 100, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": 0}
    if name == "optimum-classifier":
        model = t.DistilBertForSequenceClassification(t.DistilBertConfig(**sizes, hidden_dim=128))
        task = "text-classification"
    elif name == "optimum-decoder":
        model = t.LlamaForCausalLM(t.LlamaConfig(**sizes, intermediate_size=128, num_key_value_heads=2))
        task = "text-generation-with-past"
    else:
        model = t.T5ForConditionalGeneration(t.T5Config(**sizes, d_ff=128, d_kv=16, decoder_start_token_id=0))
        task = "text2text-generation-with-past"
    onnx_export_from_model(model.eval(), folder, task=task, do_validation=False)


def run(name: str, engine: str, folder: str, results: str, repeats: str) -> None:
    """Save the first results, and the seconds to those from the first import and for each repeat."""
    start = time.perf_counter()
    if engine == "sardonyx":
        import sardonyx

        sardonyx.alias_onnxruntime()
    work = PROGRAMS[name](Path(folder))
    arrays, times = work(), []
    first = time.perf_counter() - start
    for _ in range(int(repeats)):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    assert sys.modules["onnxruntime"].InferenceSession.__module__.startswith(engine), "the wrong engine ran"
    np.savez(results, first=first, warm=statistics.median(times or [np.nan]), **arrays)


if __name__ == "__main__":
    {"export": export, "run": run}[sys.argv[1]](*sys.argv[2:])
