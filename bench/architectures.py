"""The PyTorch networks of `networks.py`, each made by the function of its name. Only `export.py` imports this."""

from itertools import pairwise

import torch
import transformers
from torch import nn
from torch.nn import functional


def settle(model: nn.Module, example: torch.Tensor) -> None:
    """Make seeded weights act like trained ones: biases that differ, and activations that neither die nor explode."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.normal_(0, 0.05)
        norms = [module for module in model.eval().modules() if isinstance(module, nn.BatchNorm2d)]
        for norm in norms:
            # Zero-mean activations would make a deep random network chaotic, and magnify rounding errors.
            norm.weight.uniform_(0.5, 1)
            norm.bias.normal_(0.5, 0.2)
            norm.train().momentum = 1
        if norms:
            model(example)


class FirstOutput(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x)[0]


class _Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class _Gated(nn.Sequential):
    def forward(self, x):
        return x * super().forward(x)


class _Aggregation(nn.Module):
    """Layers in a row, whose input and outputs are all concatenated."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        parts = [x]
        for layer in self.layers:
            parts.append(layer(parts[-1]))
        return torch.cat(parts, 1)


def _conv(given, made, size=1, stride=1, groups=1, activation=nn.ReLU, norm=nn.BatchNorm2d) -> nn.Sequential:
    conv = nn.Conv2d(given, made, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, norm(made), activation())


def _classifier(width: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000)]


def _inverted_residual(given, hidden, made, size=3, stride=1, activation=nn.ReLU6, excite=False) -> nn.Module:
    layers = [_conv(given, hidden, activation=activation)] if hidden != given else []
    layers.append(_conv(hidden, hidden, size, stride, hidden, activation))
    if excite:
        squeeze = nn.AdaptiveAvgPool2d(1), nn.Conv2d(hidden, hidden // 4, 1), nn.ReLU()
        layers.append(_Gated(*squeeze, nn.Conv2d(hidden // 4, hidden, 1), nn.Hardsigmoid()))
    layers.append(_conv(hidden, made, activation=nn.Identity))
    return (_Residual if (given, stride) == (made, 1) else nn.Sequential)(*layers)


def _from_transformers(kind: str, **settings) -> nn.Module:
    return FirstOutput(transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **settings)))


def mobilenet_v2() -> nn.Module:
    layers, width = [_conv(3, 32, 3, 2, activation=nn.ReLU6), _inverted_residual(32, 32, 16)], 16
    for made, count, stride in (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1):
        for n in range(count):
            layers.append(_inverted_residual(width, 6 * width, made, stride=1 if n else stride))
            width = made
    return nn.Sequential(*layers, _conv(width, 1280, activation=nn.ReLU6), *_classifier(1280))


def mobilenet_v2_from_timm(weights: dict[str, torch.Tensor]) -> nn.Module:
    model = mobilenet_v2()
    layers = ["conv_stem", "bn1", *(f"blocks.0.0.{name}" for name in ("conv_dw", "bn1", "conv_pw", "bn2"))]
    for block in sorted({key.removesuffix(".conv_pwl.weight") for key in weights if "conv_pwl" in key}):
        layers += [f"{block}.{name}" for name in ("conv_pw", "bn1", "conv_dw", "bn2", "conv_pwl", "bn3")]
    ours = [module for module in model.modules() if isinstance(module, nn.Conv2d | nn.BatchNorm2d | nn.Linear)]
    for module, name in zip(ours, [*layers, "conv_head", "bn2", "classifier"], strict=True):
        module.load_state_dict({key: weights[f"{name}.{key}"] for key in module.state_dict()})
    return model


def resnet50() -> nn.Module:
    return _from_transformers("resnet")


def efficientnet_b0() -> nn.Module:
    sizes = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280}
    return _from_transformers("efficientnet", initializer_range=0.2, **sizes)


def regnet_y() -> nn.Module:
    return _from_transformers("regnet", hidden_sizes=[48, 104, 208, 440], depths=[1, 3, 6, 6], groups_width=8)


def convnext_tiny() -> nn.Module:
    return _from_transformers("convnext", layer_scale_init_value=0.3)


def swin() -> nn.Module:
    return _from_transformers("swin", depths=[2, 2, 2, 2], image_size=256, window_size=8)


def roberta() -> nn.Module:
    return _from_transformers("roberta", num_hidden_layers=4, vocab_size=30000)


def wav2vec2() -> nn.Module:
    return _from_transformers("wav2vec2", num_hidden_layers=2)


class _UNet(nn.Module):
    """`block(given, made)` is a level's layers, and `enlarge(width)` doubles a map's sides and keeps its width."""

    def __init__(self, widths: list[int], block, enlarge) -> None:
        super().__init__()
        self.down = nn.ModuleList(block(*pair) for pair in pairwise([3, *widths]))
        self.enlarge = nn.ModuleList(enlarge(width) for width in widths[:0:-1])
        self.up = nn.ModuleList(block(deep + width, width) for deep, width in pairwise(widths[::-1]))
        self.classes = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x):
        levels = []
        for block in self.down:
            levels.append(block(functional.max_pool2d(levels[-1], 2) if levels else x))
        x = levels.pop()
        for enlarge, block in zip(self.enlarge, self.up, strict=True):
            x = block(torch.cat([enlarge(x), levels.pop()], 1))
        return self.classes(x).softmax(1)


def unet() -> nn.Module:
    def block(given, made):
        first = _conv(given, made, 3, activation=nn.SiLU, norm=lambda width: nn.GroupNorm(8, width))
        return nn.Sequential(first, nn.Conv2d(made, made, 3, padding=1), nn.ReLU())

    def enlarge(width):
        return nn.ConvTranspose2d(width, width, 2, 2) if width == 128 else nn.Upsample(scale_factor=2)

    return _UNet([32, 64, 128], block, enlarge)


class _Detector(nn.Module):
    """A pyramid over the last three stages. Its heads give a box and 80 scores for each anchor of each pixel."""

    def __init__(self, stages: list[nn.Module], lateral: list[nn.Module], heads: list[nn.Module]) -> None:
        super().__init__()
        self.stages, self.lateral, self.heads = map(nn.ModuleList, (stages, lateral, heads))

    def forward(self, x):
        levels, found, above = [], [], None
        for stage in self.stages:
            levels.append(x := stage(x))
        for lateral, head in zip(self.lateral, self.heads, strict=True):
            x = lateral(levels.pop())
            above = x if above is None else x + functional.interpolate(above, scale_factor=2.0)
            found.append(head(above).permute(0, 2, 3, 1).reshape(x.shape[0], -1, 84))
        boxes, scores = torch.cat(found, 1).split([4, 80], 2)
        return boxes, scores.sigmoid()


def retinanet() -> nn.Module:
    sizes = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
    backbone = _from_transformers("resnet", **sizes).model
    head = nn.Sequential(_conv(128, 128, 3), _conv(128, 128, 3), nn.Conv2d(128, 3 * 84, 3, padding=1))
    lateral = [nn.Conv2d(width, 128, 1) for width in (512, 256, 128)]
    return _Detector([backbone.embedder, *backbone.encoder.stages], lateral, [head] * 3)


# The fresh set.


def resnet34() -> nn.Module:
    return _from_transformers("resnet", layer_type="basic", depths=[3, 4, 6, 3], hidden_sizes=[64, 128, 256, 512])


def mobilenet_v3() -> nn.Module:
    blocks = [  # hidden width, width, window, stride, squeeze-excite
        *[(16, 16, 3, 1, 0), (64, 24, 3, 2, 0), (72, 24, 3, 1, 0), (72, 40, 5, 2, 1), *[(120, 40, 5, 1, 1)] * 2],
        *[(240, 80, 3, 2, 0), (200, 80, 3, 1, 0), *[(184, 80, 3, 1, 0)] * 2, (480, 112, 3, 1, 1), (672, 112, 3, 1, 1)],
        *[(672, 160, 5, 2, 1), *[(960, 160, 5, 1, 1)] * 2],
    ]
    layers, width = [_conv(3, 16, 3, 2, activation=nn.Hardswish)], 16
    for hidden, made, size, stride, excite in blocks:
        layers.append(
            _inverted_residual(width, hidden, made, size, stride, nn.ReLU if made < 80 else nn.Hardswish, excite)
        )
        width = made
    return nn.Sequential(*layers, _conv(width, 960, activation=nn.Hardswish), *_classifier(960))


def vovnet27() -> nn.Module:
    layers, width = [_conv(3, 64, 3, 2), _conv(64, 64, 3), _conv(64, 128, 3)], 128
    for inner, made in (64, 128), (80, 256), (96, 384), (112, 512):
        dense = _Aggregation(*(_conv(inner if n else width, inner, 3) for n in range(5)))
        layers += [nn.MaxPool2d(3, 2, ceil_mode=True), dense, _conv(width + 5 * inner, made)]
        width = made
    return nn.Sequential(*layers, *_classifier(width))


def convmixer() -> nn.Module:
    def activated(conv):
        return conv, nn.GELU(), nn.BatchNorm2d(384)

    layers = [*activated(nn.Conv2d(3, 384, 7, 7))]
    for _ in range(8):
        layers += [_Residual(*activated(nn.Conv2d(384, 384, 9, padding=4, groups=384)))]
        layers += activated(nn.Conv2d(384, 384, 1))
    return nn.Sequential(*layers, *_classifier(384))


def residual_unet() -> nn.Module:
    def block(given, made):
        kinds = {"activation": nn.LeakyReLU, "norm": lambda width: nn.InstanceNorm2d(width, affine=True)}
        return nn.Sequential(_conv(given, made, 3, **kinds), _Residual(_conv(made, made, 3, **kinds)))

    return _UNet([24, 48, 96, 192], block, lambda _: nn.Upsample(scale_factor=2, mode="bilinear"))


def csp_detector() -> nn.Module:
    def conv(given, made, size=1, stride=1):
        return _conv(given, made, size, stride, activation=nn.SiLU)

    def partial(given, made, count):
        half = made // 2
        inner = _Aggregation(*(_Residual(conv(half, half, 3), conv(half, half, 3)) for _ in range(count)))
        return nn.Sequential(conv(given, half), inner, conv((count + 1) * half, made))

    stages = [conv(3, 24, 3, 2)]
    stages += [
        nn.Sequential(conv(n // 2, n, 3, 2), partial(n, n, k)) for n, k in [(48, 1), (96, 2), (192, 2), (384, 1)]
    ]
    pools = _Aggregation(*(nn.MaxPool2d(5, 1, 2) for _ in range(3)))
    lateral = [nn.Sequential(conv(384, 192), pools, conv(768, 96)), conv(192, 96), conv(96, 96)]
    heads = [nn.Sequential(partial(96, 96, 1), conv(96, 80, 3), nn.Conv2d(80, 84, 1)) for _ in range(3)]
    return _Detector(stages, lateral, heads)


def electra_small() -> nn.Module:
    return _from_transformers("electra")


def whisper_encoder() -> nn.Module:
    return FirstOutput(_from_transformers("whisper", max_source_positions=500).model.encoder)
