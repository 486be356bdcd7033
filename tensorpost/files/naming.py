"""The names in a checkpoint: of its files, its bodies and its tensors."""

from __future__ import annotations

from collections import Counter
from typing import Any

from tensorpost.errors import Path
from tensorpost.files.safetensors_header import METADATA
from tensorpost.objects.flatten import Flattener
from tensorpost.objects.paths import first_paths

SUFFIX = ".safetensors"
INDEX_SUFFIX = ".index.json"
DEFAULT_NAME = "model" + SUFFIX


def body_ref(shard: int) -> str:
    return f"{shard:032x}"


def _step_text(step: Any) -> str:
    try:
        return ".".join(map(_step_text, step)) if type(step) is tuple else str(step)
    except ValueError:  # an int with too many digits to print
        return "key"


def dotted(path: Path) -> str:
    text = ".".join(map(_step_text, path)) if path else "value"
    return text.encode(errors="backslashreplace").decode()  # JSON has no lone surrogates


def tensor_names(flat: Flattener) -> list[str]:
    """By leaf. Of two paths that read the same, the shorter keeps the name."""
    paths = first_paths(flat.outline())
    wanted = [dotted(paths.get(index, ())) for index in range(len(flat.leaves))]
    names, taken, uses = list(wanted), {METADATA, *wanted}, Counter([METADATA])
    for index in sorted(range(len(wanted)), key=lambda i: len(paths.get(i, ()))):
        uses[wanted[index]] += 1
        if uses[wanted[index]] > 1:
            while (name := f"{wanted[index]}#{uses[wanted[index]]}") in taken:
                uses[wanted[index]] += 1
            names[index] = name
            taken.add(name)
    return names
