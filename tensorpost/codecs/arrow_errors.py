"""pyarrow's exceptions, which pandas also gives as the cause of its own."""

from __future__ import annotations

import pyarrow as pa

from tensorpost.codecs.exceptions import exceptions_among

_OWN = (cls for cls in vars(pa).values() if cls is not OSError)  # which it calls ArrowIOError
DECOMPOSERS = [*exceptions_among(_OWN, "pyarrow")]
