"""ONNX Runtime's quantisers, from one file to another."""

import logging
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization


class _Calibration(quantization.CalibrationDataReader):
    def __init__(self, feeds: Iterable[dict[str, np.ndarray]]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)


def static(
    source: Path, path: Path, feeds: Iterable[dict[str, np.ndarray]], form: str, signed: bool, **options
) -> None:
    """`form` is "QDQ" or "QOperator". Weights are int8, and activations are too if `signed`."""
    with tempfile.TemporaryDirectory() as folder:
        prepared = Path(folder) / "prepared.onnx"
        quantization.quant_pre_process(source, prepared, skip_symbolic_shape=True)  # which only transformers need
        quantization.quantize_static(
            prepared,
            path,
            _Calibration(feeds),
            quantization.QuantFormat[form],
            activation_type=quantization.QuantType.QInt8 if signed else quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
            **options,
        )


def four_bits(source: Path, path: Path) -> None:
    """Blocks of 32 weights, and accuracy level 4, which lets an engine round activations to int8."""
    from onnxruntime.quantization import matmul_nbits_quantizer

    matmul_nbits_quantizer.logger.setLevel(logging.WARNING)
    quantizer = matmul_nbits_quantizer.MatMulNBitsQuantizer(
        onnx.load(source), bits=4, block_size=32, is_symmetric=True, accuracy_level=4
    )
    quantizer.process()
    onnx.save(quantizer.model.model, path)
