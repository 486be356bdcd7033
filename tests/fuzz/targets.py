"""Each parser: inputs to start from, and a check that raises only on a finding.

An input's first byte chooses how the rest is read.
"""

import contextlib
import io
import json
import shutil
import socket
import struct
import tempfile
from pathlib import Path
from unittest import mock

import xxhash

import tensorpost as tp
from tensorpost.checkpoint.safetensors_header import sealed
from tensorpost.cli.main import main
from tensorpost.integrations.fobs import read_fobs
from tensorpost.mailbox import routes
from tensorpost.mailbox.inbox import Inbox
from tensorpost.mailbox.outbox import Outbox
from tensorpost.transfer.http.access import Access
from tensorpost.transfer.http.request import Activity, Request
from tensorpost.transfer.http.uploads import Uploads
from tensorpost.transfer.spool import Budget, SpillPolicy
from tests.fuzz.codec_target import Codecs
from tests.fuzz.graph_targets import Graphs, Presets, Shards
from tests.fuzz.pickle_target import Pickles
from tests.fuzz.trees import resealed, unsealed
from tests.support import samples
from tests.support.fobs_setup import register_nvflare_decomposers
from tests.test_golden import GOLDEN, REGISTRY, model

# Compressed data may rightly expand up to max_bytes.
OPTIONS = {"registry": REGISTRY, "limits": tp.Limits(max_bytes=256 << 20)}


class Messages:
    reshapes = True

    def seeds(self):
        kinds = [*samples.all_values().values(), samples.generators()]
        values = [item for kind in kinds for item in (kind if type(kind) is list else [kind])]
        messages = [tp.encode(value, chunk_size=64, registry=REGISTRY) for value in values]
        messages += [tp.encode(model(1)[1:], registry=REGISTRY)]
        return [
            seed for n, message in enumerate(messages) for seed in unsealed(message, {0, n % 6})
        ]

    def check(self, mode, data):
        mode, message = resealed(mode, data)
        with contextlib.suppress(tp.DecodeError):
            match mode % 6:
                case 0:
                    tp.decode(message, **OPTIONS)
                case 1:
                    tp.fetch(tp.decode(message, lazy=True, **OPTIONS))
                case 2 | 3 as way:
                    tp.decode(message, arrays="numpy" if way == 2 else "torch", **OPTIONS)
                case 4:
                    json.dumps(tp.inspect(message))
                case 5:
                    tp.read(io.BytesIO(message), **OPTIONS)


class Deltas:
    def seeds(self):
        ways = {"base": model(1)}, {"compress": True}, {"base": model(1), "compress": True}
        ways += {"quantize": 8}, {"quantize": 4}
        messages = [tp.encode(model(2), registry=REGISTRY, **way) for way in ways]
        return [seed for message in messages for seed in unsealed(message, range(3))]

    def check(self, mode, data):
        base, (mode, message) = model(1), resealed(mode, data)
        way = [{}, {"into": base}, {"lazy": True}][mode % 3]
        with contextlib.suppress(tp.DecodeError):
            tp.fetch(tp.decode(message, base=base, **way, **OPTIONS))


class Files:
    """Mode 0 is a file, 1 its JSON header with a fresh seal, 2 an index, and 3 one with a seal."""

    def __init__(self):
        self._keep = tempfile.TemporaryDirectory()
        self.folder = Path(shutil.copytree(GOLDEN / "shards", self._keep.name, dirs_exist_ok=True))
        whole = (GOLDEN / "single.safetensors").read_bytes()
        end = 8 + int.from_bytes(whole[:8], "little")
        self.header, self.body = whole[8:end], whole[end:]

    def seeds(self):
        import safetensors.torch
        import torch

        theirs = safetensors.torch.save({"a": torch.ones(2, 3), "b": torch.arange(2)}, {"k": "v"})
        index = (GOLDEN / "shards/model.safetensors.index.json").read_bytes()
        plain_index = json.dumps({"weight_map": json.loads(index)["weight_map"]}).encode()
        plain_header = json.dumps({**json.loads(self.header), "__metadata__": {"format": "np"}})
        files = [theirs, tp.encode([torch.ones(2)]), self.header, plain_header.encode()]
        pairs = zip((0, 0, 1, 1, 2, 3), [*files, plain_index, index], strict=True)
        return [bytes([mode + 4 * way]) + data for mode, data in pairs for way in range(5)]

    def check(self, mode, data):
        way, mode = divmod(mode % 20, 4)
        if mode % 2:
            with contextlib.suppress(Exception):
                document, key = json.loads(data), "__metadata__" if mode == 1 else "metadata"
                if any(name.startswith("tensorpost") for name in document[key]):
                    data = json.dumps(sealed(document, key)).encode()
        path = self.folder / ("input.safetensors" if mode < 2 else "input.index.json")
        path.write_bytes(struct.pack("<Q", len(data)) + data + self.body if mode == 1 else data)
        if way < 3:
            with contextlib.suppress(tp.TensorpostError):
                tp.fetch(tp.load(path, lazy=way == 1, mmap=way == 2, **OPTIONS))
        else:
            shown = io.StringIO()
            with contextlib.redirect_stdout(shown), contextlib.redirect_stderr(shown):
                main(["inspect" if way == 3 else "verify", str(path)])
            assert shown.getvalue().replace("\n", "").isprintable()


class Fobs:
    """In an odd mode the input is the main section, and gets a header of the right length."""

    def seeds(self):
        fobs = register_nvflare_decomposers()
        seeds = [b"\0" + path.read_bytes() for path in sorted(GOLDEN.parent.glob("nvflare/*"))]
        kinds = samples.portable_values().values()
        for value in [item for kind in kinds if type(kind) is list for item in kind]:
            with contextlib.suppress(Exception):
                seeds.append(b"\1" + fobs.dumps(value)[10:])
        return [
            *seeds,
            b"\0" + fobs.dumps({"a": bytes(1100), "b": "x" * 1100}, max_value_size=1024),
        ]

    def check(self, mode, data):
        header = struct.pack(">BBQ", 100, 0, len(data)) if mode % 2 else b""
        with contextlib.suppress(tp.DecodeError):
            read_fobs(header + data, arrays=[None, "numpy", "torch"][mode // 2 % 3])


class Requests:
    """The bytes of one connection, to a server that holds one body and one letter."""

    REF, OTHER = "a" * 32, "b" * 32

    def seeds(self):
        def request(line, body=b"", more=""):
            headers = f"Authorization: Bearer t\r\nContent-Length: {len(body)}\r\n{more}"
            return f"{line} HTTP/1.1\r\n{headers}\r\n".encode() + body

        talks = [
            request(f"GET /{self.REF}", more="Range: bytes=2-7\r\n") + request(f"HEAD /{self.REF}"),
            request(f"POST /{self.REF}/done?receiver=r"),
            request(f"POST /uploads/{self.OTHER}?size=3&receivers=1")
            + request(f"PUT /uploads/{self.OTHER}?offset=0", b"abc" + xxhash.xxh3_64_digest(b"abc"))
            + request(f"GET /{self.OTHER}")
            + request(f"DELETE /uploads/{self.OTHER}"),
            request(f"PUT /inbox/{self.OTHER}?task=1", tp.encode(7)),
            request("GET /outbox?task=1&wait_ms=0")
            + request(f"POST /outbox/{self.OTHER}?state=failed", b"why"),
        ]
        return [bytes([mode]) + talk for talk in talks for mode in range(2)]

    def check(self, mode, data):
        provider = tp.MemoryProvider()
        provider.offer(self.REF, tp.Buffer(100, lambda offset, n: bytes(n)), 1)
        outbox, uploads = Outbox(provider), Uploads(provider, Budget(1 << 20), SpillPolicy(), 60)
        with mock.patch("os.urandom", lambda n: bytes.fromhex(self.OTHER)):
            outbox.post("1", ["site", "anonymous"], tp.encode(7))
        dispatch = routes.Routes(provider, Inbox(), outbox, uploads)
        access = Access({"site": "t"} if mode % 2 else None, has_secret=False)
        near, far = socket.socketpair()
        with near, far, mock.patch.object(routes, "LONGEST_POLL", 0):
            far.sendall(data)
            far.shutdown(socket.SHUT_WR)
            near.settimeout(0.1)
            with contextlib.suppress(OSError):  # which only ends the connection
                Request(near, access, dispatch, Activity())
        for ref in tuple(provider._held):
            provider.withdraw(ref)


TARGETS = {
    cls.__name__.lower(): cls
    for cls in (Messages, Graphs, Presets, Shards, Codecs, Deltas, Files, Fobs, Pickles, Requests)
}
