"""Serve a model's weights, decode them in a second process, and check every bit.

python examples/demo.py [FILE_OR_HUB_NAME]
"""

from __future__ import annotations

import argparse
import hashlib
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

import tensorpost as tp

DEFAULT_MODEL = "openai-community/gpt2"


def find_weights(name: str) -> Any:
    if os.path.exists(name):
        return tp.load(name)
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(
            name, allow_patterns=["model*.safetensors", "model.safetensors.index.json"]
        )
    except Exception as error:
        if name != DEFAULT_MODEL:
            sys.exit(f"{name!r} is no file, and the hub did not give it ({type(error).__name__})")
        print("The hub cannot be reached, so these are random weights of GPT-2's size.")
        return {f"layer.{n}": torch.randn(768, 2304) for n in range(77)}
    return tp.load(folder)


def fingerprint(weights: Any) -> str:
    """SHA-256 of every name, dtype, shape and bit, which owes nothing to the transfer's digests."""
    sha = hashlib.sha256()
    for frame in tp.encode_frames(weights):
        sha.update(frame)
    return sha.hexdigest()


def peak_megabytes() -> float:
    """The most memory that this process has held, where the system tells."""
    if sys.platform == "linux":  # getrusage would count what the parent held
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if "VmHWM" in line) * 1024 / 1e6
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return float("nan")


def receive(message: bytes, url: str) -> tuple[str, float, float]:
    tp.decode(tp.encode(torch.ones(1)))  # so that imports are not timed
    memory, began = peak_megabytes(), time.perf_counter()
    weights = tp.decode(message, source=url, progress=True)
    seconds, grown = time.perf_counter() - began, peak_megabytes() - memory
    return fingerprint(weights), seconds, grown


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", nargs="?", default=DEFAULT_MODEL, help="a checkpoint, or a hub name"
    )
    try:
        weights = find_weights(parser.parse_args().model)
    except tp.TensorpostError as error:
        sys.exit(str(error))

    spawn = multiprocessing.get_context("spawn")
    with tp.serve() as server, ProcessPoolExecutor(1, spawn) as other_process:
        memory = peak_megabytes()
        message = tp.encode(weights, provider=server, receivers=1)
        theirs, seconds, grown = other_process.submit(receive, message, server.url).result()
        server.wait(message)
        sender_grown = peak_megabytes() - memory

    summary, same = tp.inspect(message), theirs == fingerprint(weights)
    print(f"model       {len(summary['arrays'])} tensors, {summary['nbytes'] / 1e6:,.0f} MB")
    print(f"message     {len(message) / 1e3:,.1f} kB")
    print(f"throughput  {summary['nbytes'] / 1e9 / seconds:.2f} GB/s, verified ({seconds:.2f} s)")
    print(f"peak memory sender +{sender_grown:,.0f} MB, receiver +{grown:,.0f} MB with the model")
    print("every bit   " + ("the same" if same else "DIFFERENT"))
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main())
