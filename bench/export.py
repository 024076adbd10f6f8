"""Export networks from PyTorch. This runs in a process of its own, so that nothing else imports PyTorch."""

import sys
from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from . import architectures
from .networks import FRESH, TUNED, Network


def vision_transformer(path: Path) -> None:
    model = transformers.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224").eval()
    shapes = {"pixel_values": {0: torch.export.Dim("batch")}}
    torch.onnx.export(model, (torch.zeros(2, 3, 224, 224),), path, dynamic_shapes=shapes, dynamo=True, verbose=False)


class _Decoder(torch.nn.Module):
    """A language model with its cache as plain inputs and outputs, as the usual exports have it."""

    def __init__(self) -> None:
        super().__init__()
        name = "HuggingFaceTB/SmolLM2-135M-Instruct"
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def forward(self, input_ids, attention_mask, position_ids, past):
        cache = transformers.DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
        logits = self.model(input_ids, attention_mask, position_ids, cache, use_cache=True).logits
        return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))


def decoder(path: Path) -> None:
    model = _Decoder().eval()
    config = model.model.config
    names = [f"{layer}.{part}" for layer in range(config.num_hidden_layers) for part in ("key", "value")]
    tokens, past = (
        torch.ones(2, 4, dtype=torch.int64),
        [torch.zeros(2, config.num_key_value_heads, 5, config.head_dim) for _ in names],
    )
    new = {0: "batch", 1: "sequence"}
    torch.onnx.export(
        model,
        (tokens, torch.ones(2, 9, dtype=torch.int64), tokens.cumsum(1), past),
        path,
        input_names=["input_ids", "attention_mask", "position_ids", *(f"past_key_values.{name}" for name in names)],
        output_names=["logits", *(f"present.{name}" for name in names)],
        dynamic_shapes=(new, {0: "batch", 1: "total"}, new, [{0: "batch", 2: "past"}] * len(names)),
        dynamo=True,
        verbose=False,
    )


def _recurrent(layer: type[torch.nn.Module], path: Path) -> None:
    torch.manual_seed(0)
    model, axes = layer(256, 256, num_layers=2, bidirectional=True).eval(), {"x": {0: "steps", 1: "batch"}}
    torch.onnx.export(model, (torch.zeros(100, 1, 256),), path, input_names=["x"], dynamic_axes=axes, dynamo=False)


def lstm(path: Path) -> None:
    _recurrent(torch.nn.LSTM, path)


def gru(path: Path) -> None:
    _recurrent(torch.nn.GRU, path)


def _with_free_batch(model: torch.nn.Module, example: torch.Tensor, path: Path, dynamo: bool) -> None:
    if dynamo:
        options = {"dynamic_shapes": ({0: "batch"},), "external_data": False, "verbose": False}
    else:
        options = {"dynamic_axes": {"x": {0: "batch"}}, "opset_version": 17}
    torch.onnx.export(model.eval(), (example,), path, input_names=["x"], dynamo=dynamo, **options)


def trained_resnet(path: Path) -> None:
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    _with_free_batch(architectures.FirstOutput(model), torch.zeros(1, 3, 224, 224), path, dynamo=False)


def trained_mobilenet(path: Path) -> None:
    weights = load_file(hf_hub_download("timm/mobilenetv2_100.ra_in1k", "model.safetensors"))
    _with_free_batch(architectures.mobilenet_v2_from_timm(weights), torch.zeros(1, 3, 224, 224), path, dynamo=False)


def seeded(name: str, network: Network, path: Path) -> None:
    torch.manual_seed(0)
    model, example = getattr(architectures, name)(), torch.from_numpy(network.input(2))
    architectures.settle(model, example)
    _with_free_batch(model, example, path, dynamo=network.source == "dynamo")


def export(name: str, path: Path) -> None:
    if network := (TUNED | FRESH).get(name):
        seeded(name, network, path)
    else:
        {f.__name__: f for f in (vision_transformer, decoder, lstm, gru, trained_resnet, trained_mobilenet)}[name](path)


if __name__ == "__main__":
    export(sys.argv[1], Path(sys.argv[2]))
