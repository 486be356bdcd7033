"""pandas' public exceptions and warnings, and the one for a bad date."""

from __future__ import annotations

import pandas.errors
from pandas._libs.tslibs import parsing

from tensorpost.codecs.exceptions import exceptions_among

_PUBLIC = [*vars(pandas.errors).values(), getattr(parsing, "DateParseError", None)]
DECOMPOSERS = [*exceptions_among(_PUBLIC, "pandas")]
