"""The cells of an array that its library pickles as Python values, such as dates and decimals.

To get such an array's bytes, the translation needs the values themselves. It makes them with the
built-in codecs, which check their data as they would a message's.
"""

from __future__ import annotations

from collections.abc import Mapping

from tensorpost.checkpoint.foreign.files import Extent
from tensorpost.checkpoint.foreign.nodes import Reduction, Typed
from tensorpost.checkpoint.foreign.records import Call, content, fields, sequence, spend, text
from tensorpost.checkpoint.foreign.reductions import standard
from tensorpost.registry import builtin

_KINDS = "datetime.", "zoneinfo.", "decimal.", "uuid.", "builtins.complex"
_STANDARD = {key: read for key, read in standard.REDUCTIONS.items() if key.startswith(_KINDS)}


def cell(part: object, library: Mapping[str, Reduction]) -> object:
    """Make the value of a cell. `library` translates the scalars that are the library's own."""
    match part:
        case None | bool() | int() | float():
            return part
        case str():
            return text(part)
        case bytes() | Extent() | Call("builtins.bytes" | "_codecs.encode"):
            return content(part)
        case list() | tuple():
            return type(part)(cell(item, library) for item in sequence(part))
        case Call("builtins.dict"):
            return {text(key): cell(item, library) for key, item in fields(part).items()}
        case Call(str(key)) if key in library or key in _STANDARD:
            return cell((library.get(key) or _STANDARD[key])(part), library)
        case Typed(name, [data]) if binding := builtin.find_if_installed(name):
            spend(1)
            decomposer, data = binding.decomposer, cell(data, library)
            if decomposer._shape is not None:
                decomposer._shape.check(data)
                return decomposer.recompose(data)
    raise ValueError("one of its cells is of a kind that is not known")
