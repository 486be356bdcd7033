"""torch's pickled tensors and small values. None of this needs torch."""

from __future__ import annotations

import math
from dataclasses import replace

from tensorpost.checkpoint.foreign.files import Extent
from tensorpost.checkpoint.foreign.nodes import (
    FROZEN_PARAMETER,
    PARAMETER,
    REQUIRES_GRAD,
    FileArray,
    Reduction,
    container,
    typed,
)
from tensorpost.checkpoint.foreign.records import (
    Call,
    Name,
    Storage,
    content,
    exactly,
    extent_of,
    fields,
    integers,
    sequence,
    shape_of,
    text,
)
from tensorpost.checkpoint.foreign.torch_files import QUANTIZED, embedded_storage
from tensorpost.wire.dtypes import SIZES

_COMPRESSED_PARTS = {
    **dict.fromkeys(("sparse_csr", "sparse_bsr"), ("crow_indices", "col_indices", "values")),
    **dict.fromkeys(("sparse_csc", "sparse_bsc"), ("ccol_indices", "row_indices", "values")),
}
_MEMORY_FORMATS = ("contiguous_format", "preserve_format", "channels_last", "channels_last_3d")
_SCHEMES = (
    "per_tensor_affine",
    "per_channel_affine",
    "per_tensor_symmetric",
    "per_channel_symmetric",
    "per_channel_affine_float_qparams",
)
# What torch keeps on a jagged tensor. Any other attribute is the user's.
_JAGGED_OWN = {"_values", "_offsets", "_lengths", "_ragged_idx", "_metadata_cache", "_is_param"}
_JAGGED_OWN |= {"_dynamo_propagated_dynamic_indices"}

# The names that stand for a value and are not called.
CONSTANTS = {
    **{f"torch.{name}": ("torch.dtype", name) for name in (*SIZES, *QUANTIZED)},
    **{f"torch.{name}": ("torch.qscheme", name) for name in _SCHEMES},
    **{f"torch.{name}": ("torch.memory_format", name) for name in _MEMORY_FORMATS},
}


def _constant(part: object) -> str:
    return CONSTANTS[exactly(Name, part).key][1]


def _memory(storage: Storage) -> Extent:
    if storage.extent is None:
        raise ValueError("the file lacks its storage")
    return storage.extent


def _view(part: object, offset: object, size: object, stride: object, dtype: object) -> FileArray:
    """A view of a storage, which must lie inside it."""
    storage = embedded_storage(part)
    name = storage.dtype if dtype is None else _constant(dtype)
    name = QUANTIZED.get(name, name)
    shape, itemsize = shape_of(size), SIZES[name]
    strides = tuple(step * itemsize for step in shape_of(stride))
    start = exactly(int, offset) * itemsize
    reach = sum((length - 1) * step for length, step in zip(shape, strides, strict=True))
    if math.prod(shape):
        _memory(storage).part(start, reach + itemsize)
    return FileArray("torch", name, shape, strides, _memory(storage), start * all(shape), storage)


def _dense(call: Call) -> FileArray:
    storage, offset, size, stride, *rest = call.arguments
    dtype = rest.pop(2) if call.key == "torch._utils._rebuild_tensor_v3" else None
    pending = fields(rest[2] if len(rest) > 2 else None)  # operations that torch had put off
    return replace(
        _view(storage, offset, size, stride, dtype),
        flags=REQUIRES_GRAD if rest and rest[0] is True else 0,
        is_conjugated=pending.get("conj") is True,
        is_negated=pending.get("neg") is True,
    )


def _from_another_device(call: Call) -> FileArray:
    """A tensor of XLA or the like, which torch.save has copied to the host."""
    data, dtype, _, requires_grad = call.arguments
    tensor = _tensor(data)
    if type(tensor) is not FileArray or tensor.dtype != _constant(dtype):
        raise ValueError("its copy on the host has another dtype")
    return replace(tensor, flags=REQUIRES_GRAD if exactly(bool, requires_grad) else 0)


def _meta(call: Call) -> dict[str, object]:
    dtype, size, stride, requires_grad = call.arguments
    parts = {"layout": "meta", "dtype": dtype, "strides": integers(stride)}
    return {**parts, "shape": list(shape_of(size)), "requires_grad": requires_grad}


def _layout(part: object) -> str:
    match part:
        case Call("torch.serialization._get_layout", (str(name),)):
            return text(name).removeprefix("torch.")
    raise ValueError("its layout is not known")


def _sparse(call: Call) -> dict[str, object]:
    layout, data = _layout(call.arguments[0]), sequence(call.arguments[1])
    if layout == "sparse_coo":
        indices, values, size, *coalesced = data
        parts = {"indices": indices, "values": values, "coalesced": coalesced == [True]}
    else:
        *arrays, size = data
        parts = dict(zip(_COMPRESSED_PARTS[layout], arrays, strict=True))
    return {"layout": layout, **parts, "shape": list(shape_of(size)), "requires_grad": False}


def _quantized(call: Call) -> dict[str, object]:
    storage, offset, size, stride, (_, *settings) = *call.arguments[:4], sequence(call.arguments[4])
    dtype, shape = embedded_storage(storage).dtype, shape_of(size)
    if packed := {"quint4x2": 2, "quint2x4": 4}.get(dtype):
        size, stride = [-(-math.prod(shape) // packed)], [1]
    return {
        "layout": "quantized",
        "dtype": typed("torch.dtype", dtype),
        "ints": _view(storage, offset, size, stride, None),
        **dict(zip(("scale", "zero_point", "axis"), settings, strict=False)),
        "shape": list(shape),
        "requires_grad": False,
    }


_TENSORS = {
    "torch._utils._rebuild_tensor": _dense,
    "torch._utils._rebuild_tensor_v2": _dense,
    "torch._utils._rebuild_tensor_v3": _dense,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _from_another_device,
    "torch._utils._rebuild_meta_tensor_no_storage": _meta,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_qtensor": _quantized,
}


def _tensor(part: object) -> FileArray | dict[str, object]:
    """A dense tensor, or the data that the codec of any other reads."""
    call = exactly(Call, part)
    if call.key not in _TENSORS:
        raise ValueError("it is a kind of tensor that only torch can rebuild")
    found: FileArray | dict[str, object] = _TENSORS[str(call.key)](call)  # type: ignore[assignment]
    return found


def tensor_node(part: object) -> object:
    tensor = _tensor(part)
    return tensor if type(tensor) is FileArray else typed("torch.Tensor", tensor)


def _with_attributes(tensor: FileArray | dict[str, object], state: object, name: str) -> object:
    attributes = fields(state)
    if isinstance(tensor, FileArray):
        return replace(tensor, attributes=attributes or None)
    if attributes:
        raise ValueError("it is not dense, and has attributes")
    return typed(name, tensor)


def _parameter(call: Call) -> object:
    data, requires_grad, _, *state = call.arguments
    tensor, learns = _tensor(data), exactly(bool, requires_grad)
    if isinstance(tensor, FileArray):
        tensor = replace(tensor, flags=PARAMETER if learns else FROZEN_PARAMETER)
    else:
        tensor["requires_grad"] = learns
    return _with_attributes(tensor, state[0] if state else None, "torch.nn.Parameter")


def _jagged(given: dict[str, object], state: dict[str, object]) -> object:
    parts = {name: given[name] for name in ("offsets", "lengths", "requires_grad")}
    values = exactly(Call, given["values"])
    # The compiler's marks on the values are no part of the tensor.
    is_marked = values.key == "torch._tensor._rebuild_from_type_v2"
    dense = _of_class(values) if is_marked else _tensor(values)
    parts["values"] = replace(exactly(FileArray, dense), flags=0, attributes=None)
    parts |= {"jagged_dim": given["_ragged_idx"], "parameter": state.get("_is_param", False)}
    if attributes := {name: item for name, item in state.items() if name not in _JAGGED_OWN}:
        parts["attributes"] = attributes
    return typed("tensorpost.jagged.NestedTensor", parts)


def _of_class(call: Call) -> object:
    """A tensor with attributes, or one of a subclass, which must be registered."""
    function, cls, arguments, state = call.arguments
    if exactly(Name, function).key == "torch._utils._rebuild_wrapper_subclass":
        _, dtype, size, stride, offset, _, _, requires_grad = exactly(tuple, arguments)
        outer = {"dtype": dtype, "shape": list(shape_of(size)), "strides": integers(stride)}
        outer |= {"offset": offset, "requires_grad": requires_grad}
        return typed(exactly(Name, cls).text, {**fields(state), "__tensor__": outer})
    if exactly(Name, function).key == "torch.nested._internal.nested_tensor._rebuild_njt":
        return _jagged(fields(*exactly(tuple, arguments)), fields(state))
    tensor = _tensor(Call(exactly(Name, function).key, exactly(tuple, arguments)))
    if exactly(Name, cls).key == "torch.Tensor":
        return _with_attributes(tensor, state, "torch.Tensor")
    dense = exactly(FileArray, tensor)
    extra = {"state": state, "requires_grad": True} if dense.flags else {"state": state}
    return container(exactly(Name, cls).text, {"data": replace(dense, flags=0)}, extra)


def storage_node(part: object) -> object:
    """A storage that is a value itself."""
    storage = embedded_storage(part)
    memory = _memory(storage)
    data = FileArray("torch", "uint8", (memory.size,), (1,), memory, 0, storage)
    untyped = typed("tensorpost.torch.UntypedStorage", data)
    return typed("tensorpost.torch.TypedStorage", [untyped, typed("torch.dtype", storage.dtype)])


def _device(call: Call) -> object:
    kind, *index = call.arguments
    return typed("torch.device", text(kind) + "".join(f":{i}" for i in integers(index)))


def _generator(call: Call) -> object:
    match call.arguments:
        case (Call("torch.device", ("cpu",)),):
            state = exactly(FileArray, _tensor(sequence(call.state)[2]))
            return typed("torch.Generator", content(extent_of(state.storage)))
    raise ValueError("it is the generator of a GPU")


def _uninitialized(call: Call) -> object:
    name = str(call.key).rpartition(".")[2]
    persistent = True if name == "UninitializedBuffer" else None
    data = [call.arguments[0], typed("torch.dtype", "float32"), False, persistent]
    return typed(f"tensorpost.torch.{name}", data)


def _packed_sequence(call: Call) -> object:
    names = "data", "batch_sizes", "sorted_indices", "unsorted_indices"
    parts = sequence(call.arguments[0]) if call.copies_base else call.arguments
    return typed("tensorpost.torch.PackedSequence", dict(zip(names, parts, strict=True)))


def result_tuple(call: Call) -> object:
    """What `max` or `sort` returns. There is a class for each such function."""
    return container(f"tensorpost.{call.key}", list(sequence(call.arguments[0])), None)


REDUCTIONS: dict[str, Reduction] = {
    **dict.fromkeys(_TENSORS, tensor_node),
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._tensor._rebuild_from_type": _of_class,
    "torch._tensor._rebuild_from_type_v2": _of_class,
    "torch.storage._load_from_bytes": storage_node,
    "torch.serialization._get_layout": lambda call: typed("torch.layout", _layout(call)),
    "torch.Size": lambda call: typed("torch.Size", integers(*call.arguments)),
    "torch.device": _device,
    "torch._C.Generator": _generator,
    "torch.nn.parameter.UninitializedParameter": _uninitialized,
    "torch.nn.parameter.UninitializedBuffer": _uninitialized,
    "torch.nn.utils.rnn.PackedSequence": _packed_sequence,
    "torch.torch_version.TorchVersion": lambda call: typed(
        "tensorpost.torch.TorchVersion", text(*call.arguments)
    ),
}
