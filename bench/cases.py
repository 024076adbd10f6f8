"""A benchmark case is a model in the zoo archives' layout: a file, with a folder of test data beside it."""

import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from . import standins

BUILD = Path(__file__).parent.parent / "build" / "bench"
_TRAINED_SUPER_RESOLUTION = Path(__file__).parents[2] / "shared/models/super-resolution-10.onnx"

ZOO = {
    "super-resolution-10": (standins.super_resolution, (1, 1, 224, 224)),
    "shufflenet-v2-10": (standins.shufflenet_v2, (1, 3, 224, 224)),
    "yolov4": (standins.yolov4, (1, 416, 416, 3)),
    "fcn-resnet101-11": (standins.fcn_resnet101, (1, 3, 520, 520)),
}


@dataclass(frozen=True)
class Case:
    name: str
    path: Path
    counted: bool = True  # in the geometric mean
    tolerance: float = 1e-4  # of the relative L2 error
    data: str = "*"  # the folder of inputs

    def inputs(self) -> list[np.ndarray]:
        folder = min(file.parent for file in self.path.parent.glob(f"{self.data}/input_0.pb"))
        count = len(list(folder.glob("input_*.pb")))
        return [numpy_helper.to_array(onnx.load_tensor(folder / f"input_{n}.pb")) for n in range(count)]


def write_inputs(folder: Path, inputs: list[np.ndarray]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for n, array in enumerate(inputs):
        onnx.save_tensor(numpy_helper.from_array(array), folder / f"input_{n}.pb")


def write_case(name: str, model: onnx.ModelProto, inputs: list[np.ndarray], counted: bool = True) -> Case:
    folder = BUILD / name.replace(" ", "-")
    write_inputs(folder / "test_data_set_0", inputs)
    onnx.save(model, folder / "model.onnx")
    return Case(name, folder / "model.onnx", counted)


def made(name: str, make: Callable[[Path], object]) -> Path:
    path = BUILD / "exports" / name / "model.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        make(path)
    return path


def downloaded(name: str, repository: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    return made(name, lambda path: shutil.copyfile(hf_hub_download(repository, file), path))


def exported(name: str) -> Path:
    return made(name, lambda path: subprocess.run([sys.executable, "-m", "bench.export", name, path], check=True))


def case_with(name: str, path: Path, inputs: list[np.ndarray], tolerance: float = 1e-4) -> Case:
    write_inputs(path.parent / name, inputs)
    return Case(name, path, tolerance=tolerance, data=name)


def _with_weights_as_constants(name: str, model: onnx.ModelProto, inputs: list[np.ndarray]) -> list[Case]:
    """Weights listed as inputs keep ONNX Runtime off its fastest path, so the file without them is what counts."""
    weights = {tensor.name for tensor in model.graph.initializer}
    true_inputs = [value for value in model.graph.input if value.name not in weights]
    if len(true_inputs) == len(model.graph.input):
        return [write_case(name, model, inputs)]
    published = write_case(f"{name} as published", model, inputs, counted=False)
    del model.graph.input[:]
    model.graph.input.extend(true_inputs)
    return [write_case(name, model, inputs), published]


def zoo_cases(name: str) -> list[Case]:
    build, shape = ZOO[name]
    trained = name == "super-resolution-10" and _TRAINED_SUPER_RESOLUTION.exists()
    model = onnx.load(_TRAINED_SUPER_RESOLUTION) if trained else build()
    return _with_weights_as_constants(name, model, [np.random.default_rng(0).random(shape, np.float32)])


def archive_cases(folder: Path) -> list[Case]:
    """The model in an unpacked archive of the zoo's."""
    path = min(file for file in folder.rglob("*.onnx") if not file.name.startswith("."))
    return _with_weights_as_constants(folder.name, onnx.load(path), Case(folder.name, path).inputs())
