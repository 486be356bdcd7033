"""The built-in codecs of other libraries' types: what they accept must also be safe to use."""

import contextlib
import reprlib
from pathlib import Path

import tensorpost as tp
from tests.codecs.values import FAMILIES, values_of
from tests.fuzz.trees import resealed, unsealed

LIMITS = tp.Limits(max_bytes=64 << 20)
STORED_ARROW = Path(__file__).parents[1] / "golden" / "2" / "libraries" / "pyarrow.tp"


def use(value):
    """Make compiled code follow the value's indices. Only a crash or a hang is a finding."""
    with contextlib.suppress(Exception):
        library = type(value).__module__.partition(".")[0]
        if library == "scipy" and max(value.shape) < 1000:
            value.toarray()
        elif library == "pyarrow" and len(value) < 1000:
            value.to_pylist()
        elif library == "polars":
            with contextlib.suppress(BaseException):  # a panic is no `Exception`
                repr(value)
        elif library != "pyarrow":
            reprlib.repr(value)  # a full repr spells shared lists out, and so may never end


class Codecs:
    reshapes = True

    def __init__(self, families=FAMILIES):
        self.families = families

    def seeds(self):
        messages = [tp.encode(value) for family in self.families for value in values_of(family)]
        if "pyarrow" in self.families:  # as a stream, which a reader takes and no writer gives
            messages.append(STORED_ARROW.read_bytes())
        return [seed for message in messages for seed in unsealed(message, [0])]

    def check(self, mode, data):
        mode, message = resealed(mode, data)
        try:
            value = tp.decode(message, arrays=[None, "numpy", "torch"][mode % 3], limits=LIMITS)
        except tp.DecodeError:
            return
        use(value)
        with contextlib.suppress(tp.EncodeError):
            tp.encode(value)
