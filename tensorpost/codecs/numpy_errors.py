"""numpy's public exceptions and warnings."""

from __future__ import annotations

import numpy as np

from tensorpost.codecs.exceptions import exceptions_among

_PUBLIC = [*vars(getattr(np, "exceptions", np)).values(), np.linalg.LinAlgError]
DECOMPOSERS = [*exceptions_among(_PUBLIC, "numpy")]
