"""Pillow's images, as raw pixels: the receiver runs no image decoder."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import cache

import PIL
from PIL import Image, ImagePalette
from PIL.PngImagePlugin import iTXt
from PIL.TiffImagePlugin import IFDRational

from tensorpost.codecs.codec import Codec, check, version_of
from tensorpost.errors import EncodeError
from tensorpost.registry.shapes import BigInt, Choice, DictOf, Int, ListOf, Maybe, OneOf, TupleOf
from tensorpost.wire.budget import reserve

version_of(PIL, (10, 0))

# Before Pillow 10.4, `Image.MODES` lacks some of the modes that it has.
_MODES = {*Image.MODES, "I;16", "I;16B", "I;16L", "I;16N", "LA", "La", "PA", "RGBa"}
_SIDE = Int(0, (1 << 31) - 1)
# What an opened file shows beside its `info`. A JPEG's quality="keep" needs the first three.
_FILE_FIELDS = {
    "layers": int,
    "layer": ListOf(TupleOf(int)),
    "quantization": DictOf(int, ListOf(int)),
    "bits": int,
    "_text": DictOf(str, OneOf(str, iTXt)),
    "custom_mimetype": str,
    "disposal_method": int,
    "dispose_extent": TupleOf(int),
}
_SHAPE = {
    "mode": Choice(*_MODES),
    "size": [_SIDE, _SIDE],
    "palette": OneOf(None, [str, bytes]),
    "info": dict,
    # Stored messages may have the file's name. It is a path of the sender's, so it is not written.
    "file": {n: Maybe(s) for n, s in {**_FILE_FIELDS, "filename": OneOf(str, bytes)}.items()},
    "pixels": bytes,
}

Fields = dict[str, object]


def _decompose(image: Image.Image) -> object:
    if getattr(image, "is_animated", False):
        raise EncodeError("only one of its frames would travel; send image.copy() for each")
    image.load()  # first, as loading a file can change the mode and the size
    palette = None
    if image.mode in ("P", "PA") and image.palette is not None:
        palette = [image.im.getpalettemode(), bytes(image.getpalette(None))]
    stored = vars(image) if image.format else {}
    return {
        "mode": image.mode,
        "size": list(image.size),
        "palette": palette,
        "info": image.info,
        "file": {name: stored[name] for name in _FILE_FIELDS if stored.get(name) is not None},
        "pixels": image.tobytes(),
    }


@cache
def _pixel_bytes(mode: str) -> int:
    return len(Image.new(mode, (1, 1)).tobytes())


def _check(mode: str, size: list[int], palette: object, pixels: bytes, **_: object) -> None:
    width, height = size
    row_bytes = -(-width // 8) if mode == "1" else width * _pixel_bytes(mode)
    check(len(pixels) == row_bytes * height, "its pixels do not fill its size")
    check(palette is None or mode in ("P", "PA"), "its mode takes no palette")
    # Pillow keeps a pointer to each row, however short it is, and a byte for each bit of mode 1.
    reserve((8 + width * (mode == "1")) * height)


def _plain_image(
    mode: str,
    size: list[int],
    palette: tuple[str, bytes] | None,
    info: Fields,
    file: Fields,
    pixels: bytes,
) -> Image.Image:
    image = Image.new(mode, (size[0], size[1]), None)  # with no color, it is not filled first
    if pixels:
        image.frombytes(pixels)
    if palette is not None:
        image.palette = ImagePalette.ImagePalette(*palette)
        image.palette.dirty = 1
        image.load()
    image.info = info
    return image


def _codec(cls: type[Image.Image], recompose: Callable[..., Image.Image]) -> Codec[Image.Image]:
    advice = "send image.copy()"
    return Codec("tensorpost.PIL", cls, _SHAPE, _decompose, recompose, check=_check, advice=advice)


def _opened(name: str) -> Codec[Image.Image]:
    """An image that `Image.open` gave arrives as one that was loaded and has closed its file."""
    cls = getattr(importlib.import_module(f"PIL.{name}ImagePlugin"), f"{name}ImageFile")

    def recompose(
        mode: str,
        size: list[int],
        palette: tuple[str, bytes] | None,
        info: Fields,
        file: Fields,
        pixels: bytes,
    ) -> Image.Image:
        image = cls.__new__(cls)
        vars(image).update(vars(_plain_image(mode, size, palette, info, file, pixels)))
        vars(image).update(_loaded_state(name, info), **file)
        return image

    return _codec(cls, recompose)


def _loaded_state(name: str, info: Fields) -> Fields:
    """Return what the methods of each class look for, once there is nothing left to read."""
    state: Fields = {"tile": [], "fp": None, "_fp": None, "_exclusive_fp": False, "map": None}
    state |= {"filename": "", "custom_mimetype": None, "decoderconfig": ()}
    state |= {"_min_frame": 0, f"_{name}ImageFile__frame": 0}
    match name:
        case "Gif":
            state |= {"_n_frames": 1, "_is_animated": False, "global_palette": None}
        case "Jpeg":
            state |= {"app": {}, "applist": [], "icclist": []}
        case "Png":
            text = {key: item for key, item in info.items() if type(item) in (str, iTXt)}
            state |= {"n_frames": 1, "is_animated": False, "default_image": False}
            state |= {"_text": text, "private_chunks": [], "png": None}
        case "Tiff":
            state |= {"_n_frames": 1, "is_animated": False, "use_load_libtiff": False}
        case "WebP":
            state |= {"n_frames": 1, "is_animated": False}
    return state


_TERM = OneOf(BigInt(1024), float)
_LABEL = OneOf(None, str, bytes)

# The last two are found in an image's `info`.
DECOMPOSERS = [
    _codec(Image.Image, _plain_image),
    *map(_opened, ("Bmp", "Gif", "Jpeg", "Png", "Ppm", "Tiff", "WebP")),
    Codec(
        "tensorpost.PIL",
        IFDRational,
        [_TERM, _TERM],
        lambda ratio: [ratio.numerator, ratio.denominator],
        IFDRational,
        advice="send float(value)",
    ),
    Codec(
        "tensorpost.PIL",
        iTXt,
        [str, _LABEL, _LABEL],
        lambda text: [str(text), text.lang, text.tkey],
        iTXt,
        advice="send str(value)",
    ),
]
