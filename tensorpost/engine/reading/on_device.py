"""Reading the bodies that a source delivers in device memory. They have no chunks or digests.

An entry lands straight in its destination if that is on the source's device, and has the entry's
dtype and layout. Any other goes through the host, a block at a time.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from tensorpost.arrays.casting import CastWriter
from tensorpost.arrays.device_memory import exact_device, finished, flat_bytes, new_bytes, on_host
from tensorpost.buffers.access import ByteWriter
from tensorpost.engine.reading.blocks import Sink, targets_for
from tensorpost.errors import TensorpostError, TransferError, show_error
from tensorpost.transfer.chunks import Job
from tensorpost.transfer.download import Controls, download, reporter
from tensorpost.transfer.source import Source
from tensorpost.wire.table import Entry

_THROUGH_HOST = 8 << 20

Span = tuple[int, int, Tensor | ByteWriter]  # a range of a body, and its tensor or its writer


def download_with_tensors(
    jobs: list[Job], wanted: Mapping[Job, Mapping[Entry, list[Sink]]], controls: Controls
) -> None:
    """Download `jobs`, and then fill the sinks of the `wanted` entries of device bodies."""
    devices = [exact_device(_source_of(job).tensor_device) for job in wanted]
    plans = [list(_spans(*pair)) for pair in zip(wanted.values(), devices, strict=True)]
    done = sum(stop - start for job in jobs for start, stop, _ in job.targets)
    total = done + sum(stop - start for plan in plans for start, stop, _ in plan)
    with reporter(controls.progress, total) as report:
        download(jobs, replace(controls, progress=lambda so_far, _: report(so_far)))
        for job, device, plan in zip(wanted, devices, plans, strict=True):
            with finished(device):
                for span in plan:
                    for size in _fill(job, device, span):
                        done += size
                        report(done)
                        controls.check_cancel()


def _source_of(job: Job) -> Source:
    assert not isinstance(job.origin, memoryview)
    return job.origin


def _spans(entries: Mapping[Entry, list[Sink]], device: torch.device) -> Iterator[Span]:
    for entry in sorted(entries, key=lambda entry: entry.offset):
        first, *others = entries[entry]
        if first.is_run and not others and not isinstance(first.writer, CastWriter):
            flat = flat_bytes(first.writer.value, entry.stored_order(), device)
            if flat is not None:
                yield entry.offset + first.start, entry.offset + first.stop, flat
                continue
        yield from targets_for(entry, None, entries[entry])[0]


def _fill(job: Job, device: torch.device, span: Span) -> Iterator[int]:
    """Yield the size of each piece once it is placed."""
    start, stop, destination = span
    if not isinstance(destination, ByteWriter):
        _read(job, start, destination)
        yield stop - start
        return
    for offset in range(start, stop, _THROUGH_HOST):
        landing = new_bytes(min(_THROUGH_HOST, stop - offset), device)
        _read(job, offset, landing)
        destination.write(offset - start, on_host(landing))
        yield len(landing)


def _read(job: Job, start: int, tensor: Tensor) -> None:
    try:
        _source_of(job).read_tensor(job.body.ref or "", start, tensor)
    except TensorpostError:
        raise
    except Exception as error:
        raise TransferError(f"the source did not give a tensor: {show_error(error)}") from error
