"""What the codecs of torch's composite values require of the tensors that they are made of."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

import torch

from tensorpost.codecs.codec import check
from tensorpost.wire.budget import charge

_STRIDED = torch.strided


def outside_inference() -> AbstractContextManager[object]:
    """Return a context in which new tensors can be written to and trained."""
    # Entering torch's own takes longer than making a small tensor.
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether a tensor's elements lie in memory as those of a numpy array do."""
    return tensor.layout is _STRIDED and not (
        tensor.is_meta or tensor.is_quantized or tensor.is_nested
    )


def check_plain(*parts: torch.Tensor | None) -> None:
    """Refuse parts that are not dense data. One that is absent passes."""
    for part in parts:
        is_plain = part is None or (is_dense(part) and not part.requires_grad)
        check(is_plain, "a part of it is not plain data")


def alone(vector: torch.Tensor) -> torch.Tensor:
    """Return a vector that fills its storage. A view of a file or a message is copied for that."""
    is_whole = vector.is_contiguous() and vector.untyped_storage().nbytes() == vector.nbytes
    if not is_whole:
        charge(vector)
    return vector if is_whole else vector.clone(memory_format=torch.contiguous_format)


def size_of(tensor: torch.Tensor) -> torch.Size:
    """Return a tensor's shape, without running the code of a subclass that a message chose."""
    with torch._C.DisableTorchFunctionSubclass():
        return torch.Tensor.size(tensor)
