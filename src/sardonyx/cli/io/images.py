"""Pictures as tensors, and tensors as pictures."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InvalidArgument
from ...symbolic.dtypes import is_float, is_integer
from ..display import remark, shape_text
from ..extras import require
from .formats import converted

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm")
LAYOUTS = ("NCHW", "NHWC", "CHW", "HWC", "NHW", "HW")

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}

type Shape = Sequence[int | str | None]


@dataclass(frozen=True)
class Pixels:
    """A tensor's element is `(pixel * scale - mean) / std`, for pixels from 0 to 255."""

    layout: str | None = None
    scale: float | None = None
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    bgr: bool = False

    def terms(self, dtype: np.dtype, channels: int) -> tuple[float, np.ndarray, np.ndarray]:
        for flag, values in ("--mean", self.mean), ("--std", self.std):
            if len(values) not in (1, channels):
                raise InvalidArgument(f"{flag} has {len(values)} values, but the image has {channels} channels")
        if not all(self.std):
            raise InvalidArgument("--std cannot be 0")
        return self.scale or (1 / 255 if is_float(dtype) else 1), np.array(self.mean), np.array(self.std)

    def ordered(self, pixels: np.ndarray) -> np.ndarray:
        """Reorder the channels from RGB to the model's order, or back."""
        return pixels[..., [2, 1, 0, 3][: pixels.shape[-1]]] if self.bgr and pixels.shape[-1] > 1 else pixels


def _layout(shape: Shape, chosen: str | None) -> str:
    def fits(layout: str) -> bool:
        sizes = dict(zip(layout, shape, strict=True))
        batch, channels = sizes.get("N", 1), sizes.get("C", 1)
        named = isinstance(channels, str) and (channels.lower() == "c" or "channel" in channels.lower())
        return (batch == 1 or not isinstance(batch, int)) and (channels in _MODES or named)

    if chosen:
        if len(chosen) != len(shape):
            raise InvalidArgument(f"the layout {chosen} does not fit the shape {shape_text(shape)}")
        return chosen
    layouts = [layout for layout in LAYOUTS if len(layout) == len(shape) and fits(layout)]
    if len(layouts) != 1 and layouts != ["CHW", "NHW"]:  # With one channel, these two are the same.
        choices = " or ".join(layouts or (layout for layout in LAYOUTS if len(layout) == len(shape)))
        advice = f"pass --layout {choices}" if choices else "an image has 2 to 4 axes"
        raise InvalidArgument(f"the shape {shape_text(shape)} does not tell an image's layout: {advice}")
    return layouts[0]


def _pillow(module: str = "Image") -> Any:
    return require(f"PIL.{module}", "images", "an image")


def read_image(path: Path, shape: Shape, dtype: np.dtype, options: Pixels) -> np.ndarray:
    """Read an image, turn it upright, and resize it to the height and width that `shape` fixes."""
    layout = _layout(shape, options.layout)
    fixed = {axis: size for axis, size in zip(layout, shape, strict=True) if isinstance(size, int)}
    channels = fixed.get("C", 3) if "C" in layout else 1
    if channels not in _MODES:
        raise InvalidArgument(f"as {layout}, the shape {shape_text(shape)} has {channels} channels, not 1, 3 or 4")
    image = _decoded(path, channels)
    size = fixed.get("W", image.width), fixed.get("H", image.height)
    if size != image.size:
        remark(f"Resized {path} from {image.width}x{image.height} to {size[0]}x{size[1]}.")
        image = image.resize(size, _pillow().Resampling.BILINEAR)
    pixels = np.atleast_3d(np.asarray(image, np.float64))
    if pixels.shape[-1] < channels:  # 16-bit grey
        pixels = np.dstack([pixels, pixels, pixels, np.full_like(pixels, 255)][:channels])
    scale, mean, std = options.terms(dtype, channels)
    values = (options.ordered(pixels) * scale - mean) / std
    values = np.rint(values) if is_integer(dtype) else values
    return converted(np.einsum(f"NHWC->{layout}", values[None]), dtype)


def _decoded(path: Path, channels: int) -> Any:
    """Returns an image with that many channels, or one of floats from 0 to 255 for 16-bit grey."""
    pillow = _pillow()
    with path.open("rb") as file:
        try:
            opened = pillow.open(file)
            if getattr(opened, "n_frames", 1) > 1:
                remark(f"{path} has {opened.n_frames} frames: using the first.")
            image = _pillow("ImageOps").exif_transpose(opened)
        except pillow.UnidentifiedImageError as error:
            raise InvalidArgument("it is not an image in a format that Pillow reads") from error
        except (OSError, ValueError, SyntaxError, EOFError, pillow.DecompressionBombError) as error:
            raise InvalidArgument(f"the image cannot be decoded ({error})") from error
    if image.mode.startswith("I;16") or (image.mode, opened.format) == ("I", "PPM"):  # `convert` would clip these.
        grey = np.asarray(image, np.float32)
        grey[grey == image.info.get("transparency", -1)] = 65535
        return pillow.fromarray(grey / 257)
    if image.mode in ("I", "F"):
        raise InvalidArgument("its pixels are 32-bit or signed numbers with no known range: save them as .npy")
    try:
        if image.has_transparency_data and channels < 4:
            image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert(_MODES[channels])
    except ValueError as error:
        raise InvalidArgument(f"its colours cannot be converted ({error})") from error


def write_image(path: Path, array: np.ndarray, options: Pixels) -> None:
    """Undo what `read_image` does to pixels."""
    chosen = options.layout if options.layout and len(options.layout) == array.ndim else None
    layout = _layout(array.shape, chosen)
    sizes = {"N": 1, "C": 1} | dict(zip(layout, array.shape, strict=True))
    if sizes["N"] != 1 or sizes["C"] not in _MODES or array.dtype.kind in "Oc" or not array.size:
        raise InvalidArgument(f"{array.dtype} of shape {shape_text(array.shape)} is not one image: use a .npy file")
    values = np.einsum(f"{layout}->HW{'C' * ('C' in layout)}", array.astype(np.float64))
    scale, mean, std = options.terms(array.dtype, sizes["C"])
    pixels = options.ordered((np.atleast_3d(values) * std + mean) / scale)
    if not (inside := (pixels > -0.5) & (pixels < 255.5)).all():
        remark(f"{np.count_nonzero(~inside)} of {pixels.size} values lie outside 0 to 255 in {path.name}: clipped.")
    pixels = np.rint(np.nan_to_num(pixels).clip(0, 255)).astype(np.uint8)
    _pillow().fromarray(pixels[..., 0] if sizes["C"] == 1 else pixels).save(path)
