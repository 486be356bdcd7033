"""Presets: what is safe to register of scikit-learn, scipy and torch.

Each library has a file that lists its members, from the installed version. A member's restore code
evaluates no text and reaches nothing outside the process. Where the library's compiled code follows
indices or trusts shapes in restored state, a second file has a `Safeguard` that checks that state
or builds it again. A class whose state we cannot check is left out.

Importing this package only announces the libraries to the registry. It imports none of them.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Mapping

from tensorpost.errors import MissingExtraError, UsageError, brief
from tensorpost.registry.names import label_of
from tensorpost.registry.safeguards import LIBRARIES, Library, Preset, Safeguard

_SCIPY = ("stats", "interpolate", "spatial", "optimize", "cluster")
_TORCH = ["nn.modules", "nn.utils", "nn.functional", "optim", "distributions", "amp.grad_scaler"]
_TORCH += ["utils.hooks", "utils.data.dataset", "utils.data.sampler"]
# For each preset: its package on the index, and the modules in or below which its own members lie.
_LIBRARIES = {
    "sklearn": ("scikit-learn", ("sklearn",)),
    "scipy": ("scipy", tuple(f"scipy.{name}" for name in _SCIPY)),
    "torch": ("torch", (*(f"torch.{name}" for name in _TORCH), "torch._C._nn")),
}


def preset(name: str) -> list[object]:
    """Return the classes and functions of a library that are safe to pass to `register`.

    The list is computed from the installed version. Registering it leaves alone what you have
    registered yourself.

    Args:
        name: `"sklearn"`, `"scipy"` or `"torch"`.

    Raises:
        UsageError: There is no such preset.
        MissingExtraError: The library is not installed.

    Example:
        ```python
        tensorpost.register(tensorpost.preset("sklearn"))
        ```
    """
    if type(name) is not str or name not in _LIBRARIES:
        known = ", ".join(map(repr, _LIBRARIES))
        raise UsageError(f"there is no preset {brief(name)}; the presets are {known}")
    try:
        importlib.import_module(name)
    except ImportError as error:
        text = f"the preset {name!r} needs its library: pip install {_LIBRARIES[name][0]}"
        raise MissingExtraError(text) from error
    return Preset(_members(name))


@functools.cache
def _members(name: str) -> tuple[object, ...]:
    found = importlib.import_module(f"{__name__}.{name}_members").members()
    # Of two members with one default name, a message could mean only one.
    return tuple({label_of(member): member for member in found}.values())


@functools.cache
def _names(name: str) -> frozenset[str]:
    return frozenset(map(label_of, _members(name)))


def _safeguards(name: str) -> Mapping[str, Safeguard]:
    found: Mapping[str, Safeguard] = importlib.import_module(f"{__name__}.{name}_checks").SAFEGUARDS
    return found


for _name, (_, _modules) in _LIBRARIES.items():
    LIBRARIES[_name] = Library(
        _modules, functools.partial(_names, _name), functools.partial(_safeguards, _name)
    )
