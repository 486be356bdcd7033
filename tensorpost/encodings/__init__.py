"""Ways to store an array in fewer bytes.

Each is a subclass of `Blockwise` in a file of its own, with its fields in the table, its rule for
which arrays it takes, and both of its directions. An array is cut into blocks of about 2 MiB that
are encoded alone, so threads can share the work and a reader can take a part of an array.

The sender tries the encodings of `ENCODINGS` in order, and keeps each array's smallest result.
To add one, write its file and list its class here.
"""

from tensorpost.encodings.blockwise import Blockwise
from tensorpost.encodings.compression import Compressed
from tensorpost.encodings.delta import Delta
from tensorpost.encodings.quantization import Quantized

ENCODINGS: tuple[type[Blockwise], ...] = (Delta, Quantized, Compressed)
