"""Pillow's images, as raw pixels: the receiver runs no image decoder."""

from __future__ import annotations

import importlib
from typing import Any

from PIL import Image, ImageFile, ImagePalette, PngImagePlugin, TiffImagePlugin

from tensorpost.codecs.parts import content_of
from tensorpost.codecs.simple import (
    Simple,
    check,
    exactly,
    fallback,
    list_of,
    one_of,
    small_fallback,
)
from tensorpost.errors import EncodeError

_FILE_FORMATS = "Bmp", "Gif", "Jpeg", "Png", "Ppm", "Tiff", "WebP"
_FILE_FIELDS = "filename", "layers", "layer", "quantization"  # a JPEG's quality="keep" needs these
_MAX_EMPTY_SIDE = 1 << 16  # a row takes memory even if it has no pixels


def _decompose(image: Any) -> Any:
    if getattr(image, "is_animated", False):
        raise EncodeError("only one of its frames would travel; send image.copy() for each")
    pixels = image.tobytes()  # first, as loading a file can change the mode and the size
    palette = None
    if image.mode in ("P", "PA") and image.palette is not None:
        palette = [image.im.getpalettemode(), bytes(image.getpalette(None))]
    return {
        "mode": image.mode,
        "size": list(image.size),
        "palette": palette,
        "info": image.info,
        "file": {name: vars(image)[name] for name in _FILE_FIELDS if name in vars(image)},
        "pixels": pixels,
    }


def _plain_image(data: Any) -> Any:
    mode, (width, height) = exactly(str, data["mode"]), list_of(int, data["size"])
    pixels = content_of(data["pixels"])
    check(mode in Image.MODES and min(width, height) >= 0, "its mode or size is not valid")
    pixel_bytes = len(Image.new(mode, (1, 1)).tobytes())
    row_bytes = -(-width // 8) if mode == "1" else width * pixel_bytes
    check(len(pixels) == row_bytes * height, "its pixels do not fill its size")
    check(pixels or max(width, height) <= _MAX_EMPTY_SIDE, "it is empty, and too long")
    image = Image.frombytes(mode, (width, height), pixels)
    if data["palette"] is not None:
        palette_mode, colors = exactly(list, data["palette"])
        check(mode in ("P", "PA"), "its mode takes no palette")
        image.palette = ImagePalette.ImagePalette(
            exactly(str, palette_mode), exactly(bytes, colors)
        )
        image.palette.dirty = 1
        image.load()
    image.info = exactly(dict, data["info"])
    return image


def _opened(name: str) -> Simple:
    """An image that `Image.open` gave arrives as one that was loaded and has closed its file."""
    cls = getattr(importlib.import_module(f"PIL.{name}ImagePlugin"), f"{name}ImageFile")

    def recompose(data: Any) -> ImageFile.ImageFile:
        image: ImageFile.ImageFile = cls.__new__(cls)
        fields = exactly(dict, data["file"])
        check(all(key in _FILE_FIELDS for key in fields), "it has an unknown field")
        one_of((str, bytes), fields["filename"])
        vars(image).update(vars(_plain_image(data)), **fields, **_loaded_state(name))
        return image

    return fallback("PIL", cls, _decompose, recompose)


def _loaded_state(name: str) -> dict[str, Any]:
    """What the methods of each class look for, once there is nothing left to read."""
    closed: dict[str, Any] = {
        "tile": [],
        "fp": None,
        "_fp": None,
        "_exclusive_fp": False,
        "custom_mimetype": None,
    }
    one_frame = {"_min_frame": 0, f"_{name}ImageFile__frame": 0}
    own: dict[str, dict[str, Any]] = {
        "Gif": {"_n_frames": 1},
        "Png": {"n_frames": 1, "is_animated": False, "_text": None, "private_chunks": []},
        "Tiff": {"_n_frames": 1, "is_animated": False, "use_load_libtiff": False},
        "WebP": {"n_frames": 1, "is_animated": False},
    }
    return closed | one_frame | own.get(name, {})


def _ratio(data: Any) -> TiffImagePlugin.IFDRational:
    numerator, denominator = (one_of((int, float), term) for term in exactly(list, data))
    check(not max(abs(numerator), abs(denominator)) > 1 << 1024, "it is too long")
    return TiffImagePlugin.IFDRational(numerator, denominator)


# The last two are found in an image's `info`.
DECOMPOSERS = [
    fallback("PIL", Image.Image, _decompose, _plain_image),
    *map(_opened, _FILE_FORMATS),
    small_fallback(
        "PIL", TiffImagePlugin.IFDRational, lambda r: [r.numerator, r.denominator], _ratio
    ),
    small_fallback(
        "PIL",
        PngImagePlugin.iTXt,
        lambda text: [str(text), text.lang, text.tkey],
        lambda data: PngImagePlugin.iTXt(exactly(str, data[0]), data[1], data[2]),
    ),
]
