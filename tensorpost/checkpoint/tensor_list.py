"""The list of tensors in a safetensors header: its JSON, and the flat dict that it describes.

A file may have very many tensors, so these loops are compiled.
"""

from __future__ import annotations

import math
from json.encoder import encode_basestring_ascii

from tensorpost.errors import CorruptError, DecodeError, printable
from tensorpost.wire.specs import ArraySpec, is_shape, make_spec
from tensorpost.wire.table import Entry
from tensorpost.wire.tree import ENTRY
from tensorpost.wire.tree_writer import TreeWriter

Tensors = dict[str, tuple[ArraySpec, int]]  # by name: each spec, and its offset in the data

_WRITTEN = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float4_e2m1fn_x2": "F4",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_READ = {theirs: ours for ours, theirs in _WRITTEN.items()}
_PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}


def json_members(names: list[str], specs: list[ArraySpec], order: list[int]) -> list[str]:
    """Describe tensors that lie one after another, as canonical JSON and in this `order`."""
    members, start, size = [], "0", 0
    endings: dict[ArraySpec, str] = {}
    for position in range(len(names)):
        spec = specs[position]
        if spec not in endings:
            endings[spec] = _ending(spec)
        size += spec.nbytes
        name, stop = encode_basestring_ascii(names[position]), str(size)
        members.append(f'{name}: {{"data_offsets": [{start}, {stop}], {endings[spec]}')
        start = stop
    return [members[position] for position in order]


def _ending(spec: ArraySpec) -> str:
    dtype, shape = _describe(spec)
    return f'"dtype": "{dtype}", "shape": {shape}}}'


def _describe(spec: ArraySpec) -> tuple[str, list[int]]:
    """A dtype that safetensors lacks is stored as bytes."""
    dtype = _WRITTEN.get(spec.dtype) if isinstance(spec.dtype, str) else None
    if dtype == "F4" and spec.shape:  # torch counts pairs, and safetensors elements
        return dtype, [*spec.shape[:-1], 2 * spec.shape[-1]]
    return ("U8", [spec.nbytes]) if dtype in (None, "F4") else (str(dtype), list(spec.shape))


def read_tensors(document: dict[str, object], name: str) -> tuple[Tensors, list[str]]:
    """Check a header's members. Return them, and the names of those that are read as bytes."""
    tensors, as_bytes = {}, []
    specs: dict[tuple[object, ...], ArraySpec] = {}  # most tensors are like another
    for key, description in document.items():
        try:
            if not isinstance(description, dict):
                raise TypeError
            dtype, shape = description["dtype"], description["shape"]
            start, stop = description["data_offsets"]
            form = dtype, tuple(shape)
            spec = specs.get(form)
            if spec is None:
                spec = specs[form] = _checked_spec(dtype, shape, key, name)
            if type(start) is not int or stop - start != spec.nbytes:
                raise ValueError
        except (KeyError, TypeError, ValueError):
            detail = f"the description of the tensor {printable(repr(key))} is not valid"
            raise damaged(name, detail) from None
        tensors[key] = spec, start
        if spec.dtype == "uint8" and dtype != "U8":
            as_bytes.append(key)
    return tensors, as_bytes


def filled_size(tensors: Tensors, name: str) -> int:
    """Return the size of the data, which the tensors must fill exactly."""
    end = 0
    for start, size in sorted([(start, spec.nbytes) for spec, start in tensors.values()]):
        if start != end:
            raise damaged(name, "its tensors overlap or leave holes")
        end += size
    return end


def flat_dict(
    files: dict[str, Tensors], for_numpy: set[str], listed: dict[str, str]
) -> tuple[bytes, list[Entry]]:
    """Return the tree and the entries of a dict of all tensors, with one body for each file.

    Args:
        files: The tensors of each file.
        for_numpy: The files that were saved from numpy arrays.
        listed: The index's file for each tensor. It also gives the order of the keys.
    """
    found: dict[str, Entry | None] = dict.fromkeys(listed)
    for body, (file, tensors) in enumerate(files.items()):
        is_numpy = file in for_numpy
        for name, (spec, start) in tensors.items():
            # transformers also loads the tensors that a shard has and the index leaves out.
            if listed.get(name, file) == file:
                if is_numpy and spec.dtype != "float4_e2m1fn_x2":  # only torch has that one
                    spec = make_spec("numpy", spec.dtype, spec.shape)
                found[name] = Entry(spec, body, start, spec.nbytes, None)
    tree = TreeWriter()
    entries: list[Entry] = []
    tree.map_head(len(found))
    for name, entry in found.items():
        if entry is None:
            raise CorruptError(
                f"the index lists {printable(repr(name))}, and its shard lacks it; "
                "get all the files again"
            )
        tree.text(name)
        tree.indexed(ENTRY, len(entries))
        entries.append(entry)
    return tree.since(0), entries


def _checked_spec(dtype: object, shape: object, key: str, name: str) -> ArraySpec:
    if not (isinstance(dtype, str) and isinstance(shape, list) and is_shape(shape)):
        raise TypeError
    if dtype not in _READ and dtype not in _PACKED_BITS:
        raise DecodeError(
            f"the tensor {printable(repr(key))} in {name} has the unknown dtype "
            f"{printable(dtype, 20)}; upgrade tensorpost"
        )
    if (spec := _spec(dtype, shape)) is None:
        raise ValueError
    return spec


def _spec(dtype: str, shape: list[int]) -> ArraySpec | None:
    """Elements under 8 bits wide are counted by the byte, in rows if each row is whole bytes."""
    bits = _PACKED_BITS.get(dtype)
    if bits is None:
        return make_spec("torch", _READ[dtype], tuple(shape))
    if shape and shape[-1] * bits % 8 == 0:
        return make_spec("torch", _READ.get(dtype, "uint8"), (*shape[:-1], shape[-1] * bits // 8))
    nbytes, spare_bits = divmod(math.prod(shape) * bits, 8)
    return None if spare_bits else make_spec("torch", "uint8", (nbytes,))


def damaged(name: str, detail: str) -> CorruptError:
    return CorruptError(f"{name} is damaged: {detail}; get it again")
