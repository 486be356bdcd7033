"""The names in a pickle, and the keys under which their translations are listed."""

from __future__ import annotations

import _compat_pickle

from tensorpost.checkpoint.foreign.records import Name

# These libraries move their classes between private modules from one release to the next.
_FLAT = ("numpy", "pandas", "pyarrow", "pathlib", "pytz", "scipy.sparse", "dateutil", "zoneinfo")
_NOT_FLAT = ("numpy.polynomial", "scipy.sparse.linalg", "pandas.io", "pyarrow.dataset")
_MOVED = {"_io": "io", "_collections": "collections", "_datetime": "datetime"}


def name_of(module: str, qualified: str, protocol: int) -> Name:
    """The name as Python 3 spells it. Protocols 0 to 2 use the module names of Python 2."""
    if protocol < 3:
        renamed = _compat_pickle.IMPORT_MAPPING.get(module, module), qualified
        module, qualified = _compat_pickle.NAME_MAPPING.get((module, qualified), renamed)
    if qualified.partition(".")[0] == "torch":
        # A memory format's own name has "torch." in it, so pickle finds it in any module that
        # has imported torch.
        return Name(f"{module}.{qualified}", qualified)
    family = _MOVED.get(module, module)
    if not module.startswith(_NOT_FLAT):
        family = next((name for name in _FLAT if f"{module}.".startswith(f"{name}.")), family)
    return Name(f"{module}.{qualified}", f"{family}.{qualified}")
