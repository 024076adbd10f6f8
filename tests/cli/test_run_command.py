import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import onnx
import pytest
from commands import HOSTILE, error, report, save, succeed
from onnx import helper, numpy_helper
from PIL import Image
from support import node, normal

from sardonyx.cli.main import main

X = np.array([[1, 2, 3], [4, 5, 6]], np.float32)


def identity(shape, dtype=np.float32, **options):
    return save([node("Identity", "x")], {"x": np.zeros(shape, dtype)}, **options)


def pair():
    nodes = [node("Sub", "a b"), helper.make_node("Neg", ["a"], ["file"])]
    return save(nodes, {"a": X, "b": X}, outputs=["y", "file"])


def test_help_imports_no_command():
    code = "import sys; from sardonyx.cli.main import main; main(['-h'], standalone_mode=False); print(*sys.modules)"
    words = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "inspect" in words
    assert not {f"sardonyx.cli.{name}" for name in main.list_commands(None)} & set(words)


@pytest.mark.parametrize("name", main.list_commands(None))
def test_each_command_has_help(name):
    assert f" {name} [OPTIONS]" in succeed(name, "--help")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_files(encoding):
    Path("x=1.JSON").write_text('{"x": [[1, 2, 3],\r\n [4, NaN, "-Infinity"]]}', encoding)
    assert report("run", identity((2, 3)), "-i", "./x=1.JSON") == {"y": [[1, 2, 3], [4, "NaN", "-Infinity"]]}


def test_numpy_and_protobuf_files():
    np.save("a.npy", np.asfortranarray(X.astype(">f8")))
    onnx.save_tensor(numpy_helper.from_array(2 * X, "b"), "b.pb")
    np.savez_compressed("named.npz", b=2 * X, a=X)
    np.savez("ordered.npz", X, 2 * X)
    for given in ["a=a.npy", "b.pb"], ["named.npz"], ["ordered.npz"], ["a=named.npz", "b=[[2,4,6],[8,10,12]]"]:
        assert report("run", pair(), *(f"--input={text}" for text in given))["y"] == (-X).tolist()


def test_large_integers_strings_and_a_missing_batch_axis():
    assert report("run", identity((1, 2), np.int64), "-i", f"x=[{2**63 - 1}, 2.0]") == {"y": [[2**63 - 1, 2]]}
    assert report("run", identity((1,), object), "-i", 'x=["é.a"]', "-o", "y.npy") == {"y": ["é.a"]}
    assert report("run", "m.onnx", "-i", "y.npy") == {"y": ["é.a"]}


@pytest.mark.parametrize(
    ("dtype", "text", "message"),
    [
        (np.int64, "x=[1.5]", "1.5 does not fit"),
        (np.int64, f"x=[{2**63}]", "does not fit"),
        (np.uint8, "x=[-1]", "-1 does not fit"),
        (np.bool_, "x=[2]", "2 does not fit"),
        (np.float16, "x=[1e6]", "does not fit"),
        (np.float32, "x=[[1], [1, 2]]", "rows differ"),
        (np.float32, 'x=["1,5"]', "'1,5' is not a number"),
        (np.float32, "x=[null]", "null is not a number"),
        (np.float32, "x=[1,]", "not valid JSON"),
        (np.float32, 'x={"x": [1], "x": [2]}', "more than once"),
        (np.float32, "x=[1, 2]", "must have shape [1]"),
        (np.float32, "z=[1]", "no input 'z'"),
        (np.float32, "x.csv", "cannot tell the format"),
        (np.float32, "absent.npy", "no file 'absent.npy'"),
        (object, "x=[1]", "not a string"),
    ],
)
def test_values_that_do_not_fit(dtype, text, message):
    assert message in error("run", identity((1,), dtype), "-i", text)


@pytest.mark.parametrize("suffix", ["npy", "npz", "pb", "json", "png"])
@pytest.mark.parametrize("contents", [b"", b"\x93NUMPY\x01", b"PK\x03\x04 cut short"])
def test_damaged_files_are_named(suffix, contents):
    Path(f"bad.{suffix}").write_bytes(contents)
    assert f"'bad.{suffix}'" in error("run", identity((2, 3)), "-i", f"bad.{suffix}")


def test_pickles_are_refused():
    np.save("x.npy", np.array([{}]))
    assert "pickled" in error("run", identity((1,)), "-i", "x.npy")


def test_made_up_inputs():
    model = identity((1, 1), free=True)
    first = report("run", model, "--dim", "x_1=4")
    assert np.shape(first["y"]) == (1, 4)
    assert first == report("run", model, "--shape", "x=1,4") != report("run", model, "--shape", "x=1,4", "--seed", 1)
    assert "['x_0', 'x_1']" in error("run", model, "--dim", "batch=2")
    assert "['b'] are missing" in error("run", pair(), "-i", f"a={X.tolist()}")
    assert report("run", pair(), "-i", f"a={X.tolist()}", "--random")["file"] == (-X).tolist()


def test_outputs():
    given = ["run", pair(), "-i", f"a={X.tolist()}", "-i", f"b={(X * 3).tolist()}"]
    assert "y: float32 [2, 3]  min -12  mean -7  max -2 at [0, 0]" in succeed(
        *given, "-o", "all.npz", "-o", "y=y.pb", "-o", "file=f.npy"
    )
    assert {name: x.tolist() for name, x in np.load("all.npz").items()} == report(*given)
    np.testing.assert_array_equal(numpy_helper.to_array(onnx.load_tensor("y.pb")), -2 * X)
    np.testing.assert_array_equal(np.load("f.npy"), -X)
    assert "holds one output" in error(*given, "-o", "y.npy")
    assert "no output 'z'" in error(*given, "-o", "z=y.npy")
    succeed("run", identity((1,), ml_dtypes.bfloat16), "-i", "x=[1.5]", "-o", "half.npy")
    assert np.load("half.npy").tolist() == [1.5]


def test_no_input_is_overwritten_and_no_output_is_partial():
    np.save("x.npy", X[0])
    Path("link.npy").symlink_to("x.npy")
    Path("old.json").write_text("old")
    given = ["run", identity((3,)), "-i", "x=x.npy"]
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert "is an input" in error(*given, "-o", "link.npy")
    assert "an image has 2 to 4 axes" in error(*given, "-o", "old.json", "-o", "y.png")
    assert "No such file" in error(*given, "-o", "absent/y.npy")
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_names_stay_text():
    model = save([helper.make_node("Neg", [HOSTILE], [HOSTILE * 2])], {HOSTILE: X[0]}, outputs=[HOSTILE * 2])
    assert "\\x1b[2J\\n" in succeed("run", model, "-i", f"{HOSTILE}=[1, 2, 3]", "-o", "y.npz")
    assert np.load("y.npz")[HOSTILE * 2].tolist() == [-1, -2, -3]


def pixels(shape, *flags, file="x.png"):
    return np.array(report("run", identity(shape), "-i", file, "--scale", 1, *flags)["y"])


def test_image_layouts_scaling_and_round_trip(rng):
    rgb = rng.integers(0, 256, (5, 6, 3), np.uint8)
    Image.fromarray(rgb).save("x.png")
    np.testing.assert_array_equal(pixels((1, 5, 6, 3), "--bgr")[0], rgb[..., ::-1])
    flags = ["--mean", ".1,.2,.3", "--std", "1/2", "-o", "y.png"]
    y = report("run", identity((1, 3, 1, 1), free=[0, 2, 3]), "-i", "x.png", *flags)["y"]
    np.testing.assert_allclose(y[0], ((rgb / 255 - [0.1, 0.2, 0.3]) * 2).transpose(2, 0, 1), atol=1e-6)
    np.testing.assert_array_equal(Image.open("y.png"), rgb)
    assert pixels((1, 1, 8, 9)).shape == (1, 1, 8, 9)
    assert "--layout NCHW or NHWC" in error("run", identity((1, 3, 3, 3)), "-i", "x.png")
    assert pixels((1, 3, 3, 3), "--layout", "nhwc").shape == (1, 3, 3, 3)


def test_images_as_people_save_them():
    Image.new("RGBA", (2, 2), (0, 100, 0, 0)).save("x.png")
    assert pixels((2, 2, 3))[0, 0].tolist() == [255, 255, 255]
    assert pixels((2, 2, 4))[0, 0].tolist() == [0, 100, 0, 0]
    palette = Image.frombytes("P", (2, 1), b"\0\1")
    palette.putpalette([9, 8, 7, 1, 2, 3])
    palette.save("x.png", transparency=1)
    assert pixels((1, 2, 3), "--layout", "HWC").tolist() == [[[9, 8, 7], [255, 255, 255]]]
    for file in "x.png", "x.tiff", "x.pgm":
        Image.fromarray(np.array([[0, 300], [25700, 65535]], np.uint16)).save(file)
        np.testing.assert_allclose(pixels((2, 2, 3), file=file)[..., 2], [[0, 300 / 257], [100, 255]], rtol=1e-6)
    grey, exif = np.arange(6, dtype=np.uint8).reshape(2, 3), Image.Exif()
    exif[0x0112] = 6  # to be shown turned a quarter clockwise
    Image.fromarray(grey).save("x.png", exif=exif)
    np.testing.assert_array_equal(pixels((3, 2)), np.rot90(grey, -1))
    Image.fromarray(X).save("x.tiff")
    assert "no known range" in error("run", identity((2, 3)), "-i", "x.tiff")


def test_a_file_that_cannot_be_reached_is_not_called_missing():
    model = identity((2, 3))
    Path("loop.npy").symlink_to("loop.npy")
    assert "there is no file" in error("run", model, "-i", "absent.npy")
    assert os.strerror(errno.ELOOP) in error("run", model, "-i", "loop.npy")
    np.save("x.npy", X)
    assert os.strerror(errno.ELOOP) in error("run", model, "-i", "x.npy", "--output", "loop.npy")


def test_missing_extras_are_named(monkeypatch):
    Path("x.png").touch()
    for module in "PIL.Image", "huggingface_hub", "onnxruntime":
        monkeypatch.setitem(sys.modules, module, None)
    assert "[images] extra" in error("run", identity((2, 3)), "-i", "x.png")
    assert "[hub] extra" in error("run", "hf://owner/repo/m.onnx")
    assert "[compare] extra" in error("compare", "m.onnx")


def test_a_model_on_the_hub_with_external_weights(monkeypatch, rng):
    weights, requests = normal(rng, 500), []
    Path("remote/onnx").mkdir(parents=True)
    save([node("Neg", "w")], {}, {"w": weights}, path="remote/onnx/m.onnx", external=True)

    def download(repository, file, revision):
        requests.append((repository, file, revision))
        Path("snapshots/c0ffee/onnx").mkdir(parents=True, exist_ok=True)
        return shutil.copy(f"remote/{file}", f"snapshots/c0ffee/{file}")

    monkeypatch.setitem(sys.modules, "huggingface_hub", SimpleNamespace(hf_hub_download=download))
    assert report("run", "hf://owner/repo@v1/onnx/m.onnx") == {"y": (-weights).tolist()}
    assert requests == [("owner/repo", "onnx/m.onnx", "v1"), ("owner/repo", "onnx/m.data", "c0ffee")]
    assert "cannot download 'absent.onnx'" in error("run", "hf://owner/repo/absent.onnx")
    assert "OWNER/REPO/FILE" in error("run", "hf://owner/repo")
