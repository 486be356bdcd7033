"""What pickled data sets hold besides arrays: images, polars' frames and tokenized batches.

Each of these pickles nearly the data that its codec reads, and the codec checks it.
"""

from __future__ import annotations

from functools import partial

from tensorpost.checkpoint.foreign.nodes import Pairs, Reduction, container, run_of, typed
from tensorpost.checkpoint.foreign.records import (
    Call,
    content,
    extent_of,
    fields,
    integers,
    pairs_of,
    sequence,
)

POLARS_DTYPES = "polars.datatypes.classes."

_IMAGE_FILES = "Bmp", "Gif", "Jpeg", "Png", "Ppm", "Tiff", "WebP"


def _image(name: str, call: Call) -> object:
    info, mode, size, colors, pixels, *of_file = sequence(call.state)
    has_palette = bool(colors) and mode in ("P", "PA")
    parts = {
        "mode": mode,
        "size": integers(size),
        "palette": _palette(colors) if has_palette else None,
        "info": info,
        # A JPEG's state ends with these, after the name of its file.
        "file": {"layers": of_file[-2], "layer": of_file[-1]} if len(of_file) > 1 else {},
        "pixels": run_of(extent_of(pixels), "bytes"),
    }
    return typed(f"tensorpost.PIL.{name}", parts)


def _palette(colors: object) -> list[object]:
    """Pillow writes a mode and bytes. Its older releases list only the numbers."""
    match sequence(colors):
        case [str(mode), packed]:
            return [mode, content(packed)]
    packed = bytes(integers(colors))
    return ["RGBA" if len(packed) > 3 * 256 else "RGB", packed]


def _ratio(call: Call) -> object:
    return typed("tensorpost.PIL.IFDRational", list(sequence(call.state)[1:]))


def _labelled_text(call: Call) -> object:
    labels = fields(call.state)
    return typed("tensorpost.PIL.iTXt", [call.arguments[0], labels.get("lang"), labels.get("tkey")])


def _serialized(name: str, call: Call) -> object:
    return typed(name, run_of(extent_of(call.state), "bytes"))


def _schema(call: Call) -> object:
    halves = list(sequence(call.pairs))
    return typed("tensorpost.polars.Schema", [halves[::2], halves[1::2]])


def polars_dtype(call: Call) -> object:
    """There is a class for each dtype. Only polars can write the data of one with parameters."""
    if fields(call.state):
        raise ValueError("it is a dtype with parameters, outside a frame")
    return typed(str(call.key).replace(POLARS_DTYPES, "tensorpost.polars."), None)


def _batch(name: str, call: Call) -> object:
    attributes = fields(call.state)
    items = Pairs(pairs_of(attributes.pop("data")))
    if "encodings" in attributes:
        attributes["_encodings"] = attributes.pop("encodings")
    return container(f"tensorpost.transformers.{name}", items, attributes)


REDUCTIONS: dict[str, Reduction] = {
    "PIL.Image.Image": partial(_image, "Image"),
    **{
        f"PIL.{kind}ImagePlugin.{kind}ImageFile": partial(_image, f"{kind}ImageFile")
        for kind in _IMAGE_FILES
    },
    "PIL.TiffImagePlugin.IFDRational": _ratio,
    "PIL.PngImagePlugin.iTXt": _labelled_text,
    "polars.dataframe.frame.DataFrame": partial(_serialized, "tensorpost.polars.DataFrame"),
    "polars.series.series.Series": partial(_serialized, "tensorpost.polars.Series"),
    "polars.schema.Schema": _schema,
    "tokenizers.Encoding": partial(_serialized, "tensorpost.tokenizers.Encoding"),
    "transformers.tokenization_utils_base.BatchEncoding": partial(_batch, "BatchEncoding"),
    "transformers.feature_extraction_utils.BatchFeature": partial(_batch, "BatchFeature"),
}
