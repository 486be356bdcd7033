"""S3's multipart uploads and conditional writes, through s3fs's client and with its options.

s3fs's own file sends one part at a time, and cannot go back to fill in a header.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from itertools import chain, islice
from typing import Any

from tensorpost.buffers.memory import Bytes
from tensorpost.wire.table import is_ref

ABSENT = {"IfNoneMatch": "*"}  # the condition that an object does not exist

_PART_SIZE = 8 << 20
_MAX_PARTS = 9000  # S3 takes 10,000
_MOST_IN_FLIGHT = 64 << 20  # bytes, or else two parts


def upload(
    fs: Any,
    path: str,
    pieces: Iterable[Bytes],
    size: int,
    final_start: Callable[[], bytes] | None,
    condition: dict[str, str],
) -> bool:
    """Write one object, which appears when its last part has arrived. See `Folder.write`.

    Returns False if the condition does not hold.
    """
    bucket, key, _ = fs.split_path(path)
    part_size = max(_PART_SIZE, size // _MAX_PARTS)
    pieces = iter(pieces)
    start = next(pieces, b"")
    parts = enumerate(_cut(chain([start], pieces), part_size), 1)
    # The parts that hold the start are sent last, once its final bytes are known.
    held = list(islice(parts, -(-len(start) // part_size) if final_start else 0))

    def completed() -> Iterator[tuple[int, bytearray]]:
        yield from parts
        rest = memoryview(final_start() if final_start else b"")
        for number, part in held:
            part[: min(len(rest), part_size)] = rest[:part_size]
            rest = rest[part_size:]
            yield number, part

    if size < part_size:
        body = b"".join(part for _, part in sorted(completed()))
        stored = _call_if(condition, fs, "put_object", Bucket=bucket, Key=key, Body=body)
    else:
        where = {"Bucket": bucket, "Key": key}
        stored = _upload_parts(fs, where, completed(), part_size, condition)
    fs.invalidate_cache(path)
    return stored


def unchanged(fs: Any, path: str) -> dict[str, str]:
    """Return the condition that an object still is as it is now."""
    bucket, key, _ = fs.split_path(path)
    try:
        return {"IfMatch": fs.call_s3("head_object", Bucket=bucket, Key=key)["ETag"]}
    except FileNotFoundError:
        return ABSENT


def remove(fs: Any, path: str, condition: dict[str, str]) -> bool:
    """Remove an object, or return False if the condition does not hold."""
    bucket, key, _ = fs.split_path(path)
    fs.invalidate_cache(path)
    return condition != ABSENT and _call_if(condition, fs, "delete_object", Bucket=bucket, Key=key)


def status_of(error: BaseException) -> int | None:
    """Return the HTTP status of the answer for which s3fs raised this error."""
    response = getattr(error.__cause__, "response", None)
    if not isinstance(response, dict):
        return None
    status: int | None = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return status


def _call_if(condition: dict[str, str], fs: Any, method: str, **arguments: object) -> bool:
    """Make a request, and return False if the server finds that the condition does not hold."""
    try:
        fs.call_s3(method, **arguments, **condition)
    except OSError as error:
        status = status_of(error)
        if condition and status == 501:  # some of S3's imitations have no conditional writes
            return _call_if({}, fs, method, **arguments)
        # A 409 means that a rival's write was under way, and a 404 that the object has gone.
        if condition and (status in (409, 412) or (status == 404 and "IfMatch" in condition)):
            return False
        raise
    return True


def _cut(pieces: Iterable[Bytes], part_size: int) -> Iterator[bytearray]:
    """Cut into parts of one size, except for the last. Cloudflare R2 takes no others."""
    part, filled = bytearray(part_size), 0
    for piece in pieces:
        rest = memoryview(piece)
        while len(rest):
            n = min(len(rest), part_size - filled)
            memoryview(part)[filled : filled + n] = rest[:n]
            rest, filled = rest[n:], filled + n
            if filled == part_size:
                yield part
                part, filled = bytearray(part_size), 0
    if filled:
        yield part[:filled]


def _upload_parts(
    fs: Any,
    where: dict[str, str],
    parts: Iterable[tuple[int, bytearray]],
    part_size: int,
    condition: dict[str, str],
) -> bool:
    stored = False
    where = {**where, "UploadId": fs.call_s3("create_multipart_upload", **where)["UploadId"]}
    running: dict[Future[Any], int] = {}
    sent: list[dict[str, Any]] = []

    def wait_until(at_most: int) -> None:
        while len(running) > at_most:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                number, reply = running.pop(future), future.result()
                sent.append({"PartNumber": number, "ETag": reply["ETag"]})

    try:
        for number, part in parts:
            request = fs._call_s3("upload_part", **where, PartNumber=number, Body=part)
            running[asyncio.run_coroutine_threadsafe(request, fs.loop)] = number
            # The first part goes alone: some servers date an upload only by its parts.
            wait_until(max(2, _MOST_IN_FLIGHT // part_size) - 1 if sent else 0)
        wait_until(0)
        sent.sort(key=lambda part: part["PartNumber"])
        whole = {**where, "MultipartUpload": {"Parts": sent}}
        stored = _call_if(condition, fs, "complete_multipart_upload", **whole)
    finally:
        if not stored:
            wait(running, timeout=10)  # a part that arrives after the abort may be kept, and billed
            for future in running:
                future.cancel()
            with contextlib.suppress(Exception):
                fs.call_s3("abort_multipart_upload", **where)
    return stored


def abort_uploads(fs: Any, root: str, before: float) -> int:
    """Abort the bodies' uploads that have been idle since `before`. S3 bills for their parts."""
    bucket, _, prefix = f"{root}/".partition("/")
    aborted = 0
    markers = "KeyMarker", "UploadIdMarker"
    uploads = _listing(
        fs, "list_multipart_uploads", "Uploads", markers, Bucket=bucket, Prefix=prefix
    )
    for found in (found for found in uploads if is_ref(found["Key"][len(prefix) :])):
        where = {"Bucket": bucket, "Key": found["Key"], "UploadId": found["UploadId"]}
        parts = _listing(fs, "list_parts", "Parts", ["PartNumberMarker"], **where)
        times = [found.get("Initiated"), *(part["LastModified"] for part in parts)]
        if max((when.timestamp() for when in times if when), default=before) < before:
            fs.call_s3("abort_multipart_upload", **where)
            aborted += 1
    return aborted


def _listing(
    fs: Any, method: str, field: str, markers: Iterable[str], **query: Any
) -> Iterator[dict[str, Any]]:
    """Yield the items of every page of a listing."""
    while True:
        page = fs.call_s3(method, **query)
        yield from page.get(field, [])
        if not page.get("IsTruncated"):
            return
        query |= {marker: page.get(f"Next{marker}", "") for marker in markers}
