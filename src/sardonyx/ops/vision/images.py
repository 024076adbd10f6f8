"""Image decoding, through Pillow."""

import io

import numpy as np

from ...errors import Unsupported, require
from ..registry import op

_FORMATS = ("BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")  # Pillow's other readers never see the bytes


@op("ImageDecoder", host=True)
def image_decoder(encoded: np.ndarray, *, pixel_format: str = "RGB") -> np.ndarray:
    """Bytes that cannot be decoded give an empty image."""
    require(pixel_format in ("RGB", "BGR", "Grayscale"), f"{pixel_format!r} is not a pixel format")
    try:
        from PIL import Image
    except ImportError as error:
        raise Unsupported("decoding images needs Pillow: run `pip install sardonyx[images]`") from error
    grey = pixel_format == "Grayscale"
    try:
        with Image.open(io.BytesIO(encoded.tobytes()), formats=_FORMATS) as image:
            pixels = np.atleast_3d(np.array(image.convert("L" if grey else "RGB")))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        return np.empty((0, 0, 1 if grey else 3), np.uint8)
    return pixels[..., ::-1] if pixel_format == "BGR" else pixels
