"""The keys of a torch module's state dict, and how they match those of a message."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

EXTRA_STATE = "_extra_state"  # the end of the key of what get_extra_state gives
COMPILED = re.compile(r"(?<![^.])_orig_mod\.")  # what torch.compile adds to the keys of a module


def keys_in(sent: Mapping[object, object], names: Iterable[str]) -> dict[str, str]:
    """Return the message's key for each of a module's. A compiled one takes its inner module's."""
    keys = {name: name for name in names}
    if compiled := [name for name in keys if name not in sent and COMPILED.search(str(name))]:
        theirs = {COMPILED.sub("", key): key for key in sent if type(key) is str}
        for name in compiled:
            inner = COMPILED.sub("", name)
            keys[name] = theirs.get(inner, inner)
    return keys
