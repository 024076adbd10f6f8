"""ONNX-to-ONNX rules that know no hardware. What they leave is still standard ONNX."""

from .conv_fusion import ConvAddFusion, ConvBatchNormalizationFusion, ConvMulFusion
from .elimination import IdentityElimination, UnsqueezeElimination
from .folding import ConstantFolding
from .rules import Declined, Rule, RuleBasedTransformer


def basic_transformer() -> RuleBasedTransformer:
    rules = (
        IdentityElimination,
        UnsqueezeElimination,
        ConstantFolding,
        ConvBatchNormalizationFusion,
        ConvMulFusion,
        ConvAddFusion,
    )
    return RuleBasedTransformer(rule() for rule in rules)


__all__ = [
    "ConstantFolding",
    "ConvAddFusion",
    "ConvBatchNormalizationFusion",
    "ConvMulFusion",
    "Declined",
    "IdentityElimination",
    "Rule",
    "RuleBasedTransformer",
    "UnsqueezeElimination",
    "basic_transformer",
]
