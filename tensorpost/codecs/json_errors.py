"""The exception of the json module."""

from __future__ import annotations

import json

from tensorpost.codecs.exceptions import exceptions_among

DECOMPOSERS = [*exceptions_among([json.JSONDecodeError], "json")]
