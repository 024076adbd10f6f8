"""ONNX-to-ONNX rules that know no hardware. What they leave is still standard ONNX."""

from .conv_fusion import ConvAddFusion, ConvBatchNormalizationFusion, ConvMulFusion
from .denormals import DenormalWeightElimination
from .elimination import IdentityElimination, UnsqueezeElimination
from .folding import ConstantFolding
from .rules import ANY_OPERATOR, Outcome, Rule, RuleBasedTransformer, Transformer
from .site import Declined, Site
from .softmax_fusion import LogSoftmaxFusion


def basic_transformer() -> RuleBasedTransformer:
    rules = (
        IdentityElimination,
        UnsqueezeElimination,
        ConstantFolding,
        ConvBatchNormalizationFusion,
        ConvMulFusion,
        ConvAddFusion,
        LogSoftmaxFusion,
        DenormalWeightElimination,
    )
    return RuleBasedTransformer(rule() for rule in rules)


__all__ = [
    "ANY_OPERATOR",
    "ConstantFolding",
    "ConvAddFusion",
    "ConvBatchNormalizationFusion",
    "ConvMulFusion",
    "Declined",
    "DenormalWeightElimination",
    "IdentityElimination",
    "LogSoftmaxFusion",
    "Outcome",
    "Rule",
    "RuleBasedTransformer",
    "Site",
    "Transformer",
    "UnsqueezeElimination",
    "basic_transformer",
]
