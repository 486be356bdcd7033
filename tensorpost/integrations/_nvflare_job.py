"""The component that `nvflare.enable` adds to the server and to every site.

After the sender's filters, a task or a result is emptied of all but its headers, and gets a small
tensorpost message instead. Before the receiver's filters, the receiver downloads the arrays in
pieces over NVFlare's auxiliary channel, and puts the content back. So filters see real arrays, no
port is opened, and the server holds no copy of the model for each site.

Sites may also give each other tasks, as in swarm learning. NVFlare tells no component who is about
to get such a task or whose result has come, so these are left as they are. A site therefore packs a
result only if its task came packed, and the server packs even a task that has no content.

Exported jobs and sites' allow lists name `Transport` by its path, so it must not move.
"""

from __future__ import annotations

import contextlib
from typing import Any

from nvflare.apis.dxo import DXO, DataKind
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_component import FLComponent
from nvflare.apis.fl_constant import FLContextKey, ReturnCode, SiteType
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import ReservedHeaderKey, Shareable
from nvflare.app_common.abstract.fl_model import FLModel, ParamsType

import tensorpost as tp

_NAME = "tensorpost"  # of the component, of its topic, and of the message's key in a Shareable
_CAME_PACKED = "tensorpost.came_packed"
_PIECE_SIZE = 4 << 20
_REQUEST_TIMEOUT = 60.0
_STREAMS = 4


class Transport(FLComponent):  # type: ignore[misc]
    """Moves the content of tasks and results. NVFlare writes its arguments into the job."""

    def __init__(self, on_server: bool, compress: bool = False, quantize: int | None = None):
        super().__init__()
        self.on_server, self.compress, self.quantize = on_server, compress, quantize
        tp.encode(
            None, compress=compress, quantize=quantize
        )  # refuses a wrong option before the job is submitted
        self._provider = tp.MemoryProvider()
        for cls in (Shareable, DXO, FLModel, DataKind, ParamsType):
            with contextlib.suppress(ValueError):  # the user has a decomposer for it, which stays
                tp.register(cls)

    def add_to_fed_job(self, job: Any, ctx: object, **_: object) -> Any:
        """NVFlare calls this on whatever a recipe adds to its job."""
        # Otherwise NVFlare would copy some of our source files into the job.
        job.set_app_packages(sorted({*job.job.app_packages, "tensorpost"}))
        return job.add_component(_NAME, self, ctx)

    def requires_materialized_task_result(self, task_name: str) -> bool:
        """A script in a process of its own must hand its arrays to the site, not a reference."""
        return True

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        if event_type == EventType.START_RUN:
            fl_ctx.get_engine().register_aux_message_handler(_NAME, self._answer)
            return
        if self.on_server:
            steps = {
                EventType.AFTER_TASK_DATA_FILTER: (self._pack, FLContextKey.TASK_DATA),
                EventType.BEFORE_TASK_RESULT_FILTER: (self._unpack, FLContextKey.TASK_RESULT),
            }
        else:
            steps = {
                EventType.BEFORE_TASK_DATA_FILTER: (self._unpack, FLContextKey.TASK_DATA),
                EventType.AFTER_TASK_RESULT_FILTER: (self._pack, FLContextKey.TASK_RESULT),
            }
        if event_type not in steps:
            return
        step, key = steps[event_type]
        shareable = fl_ctx.get_prop(key)
        try:
            step(shareable, fl_ctx)
        except tp.TensorpostError as error:
            # NVFlare would only log an exception, and go on with what is in the Shareable.
            _take_content(shareable)
            if key == FLContextKey.TASK_DATA:
                self.system_panic(f"tensorpost could not move the task: {error}", fl_ctx)
            else:  # one site's failure, which the workflow may tolerate
                self.log_error(fl_ctx, f"tensorpost could not move the result: {error}")
                shareable.set_return_code(ReturnCode.TASK_RESULT_FILTER_ERROR)

    def _pack(self, shareable: Shareable, fl_ctx: FLContext) -> None:
        if not (self.on_server or fl_ctx.get_prop(_CAME_PACKED)):
            return
        if (content := _take_content(shareable)) or self.on_server:
            shareable[_NAME] = tp.encode(
                content,
                provider=self._provider,
                receivers=1,
                # The server's sites share the one copy that NVFlare makes for a broadcast. A
                # site's script runs on meanwhile, and may change its model.
                snapshot=not self.on_server,
                compress=self.compress,
                quantize=self.quantize,
            )

    def _unpack(self, shareable: Shareable, fl_ctx: FLContext) -> None:
        if _NAME not in shareable:
            return
        fl_ctx.set_prop(_CAME_PACKED, True, private=True, sticky=False)  # for this task only
        peer = fl_ctx.get_peer_context().get_identity_name() if self.on_server else SiteType.SERVER
        source = _PeerSource(fl_ctx.get_engine(), peer)
        content = tp.decode(shareable.pop(_NAME), source=source, timeout=2 * _REQUEST_TIMEOUT)
        if type(content) is not dict or ReservedHeaderKey.HEADERS in content:
            raise tp.DecodeError("the message does not hold the content of a Shareable")
        shareable.update(content)

    def _answer(self, topic: str, request: Shareable, fl_ctx: FLContext) -> Shareable:
        if "receiver" in request:
            self._provider.done(request["ref"], request["receiver"])
            return Shareable()
        start = request["start"]
        piece = bytearray(min(request["stop"] - start, _PIECE_SIZE))
        try:
            stream: Any = self._provider.open(request["ref"], start, start + len(piece))
            with contextlib.closing(stream):
                rest = memoryview(piece)
                while rest and (count := stream.readinto(rest)):
                    rest = rest[count:]
        except tp.ExpiredError:
            return Shareable({"expired": True})
        return Shareable({"piece": piece})


def _take_content(shareable: Shareable) -> dict[object, object]:
    """Remove and return all but the headers, which NVFlare reads and adds to on the way."""
    return {key: shareable.pop(key) for key in list(shareable) if key != ReservedHeaderKey.HEADERS}


class _PeerSource(tp.Source):
    """The `Transport` of the server or of one site, as seen from the other end."""

    def __init__(self, engine: Any, peer: str) -> None:
        self._engine, self._peer = engine, peer

    def open(self, ref: str, start: int, stop: int) -> _PeerStream:
        return _PeerStream(self, ref, start, stop)

    def done(self, ref: str, receiver_id: str) -> None:
        self.ask(ref=ref, receiver=receiver_id)

    def stream_count(self, nbytes: int) -> int:
        return min(_STREAMS, nbytes // _PIECE_SIZE + 1)

    def ask(self, **request: object) -> Shareable:
        with self._engine.new_context() as fl_ctx:
            replies = self._engine.send_aux_request(
                [self._peer], _NAME, Shareable(request), _REQUEST_TIMEOUT, fl_ctx
            )
        reply = replies.get(self._peer)
        code = ReturnCode.COMMUNICATION_ERROR if reply is None else reply.get_return_code()
        if code != ReturnCode.OK:
            raise ConnectionError(f"NVFlare's request ended with {code}")  # which is retried
        return reply


class _PeerStream:
    """A range of a body, with one request for each piece."""

    def __init__(self, source: _PeerSource, ref: str, start: int, stop: int) -> None:
        self._source, self._ref, self._start, self._stop = source, ref, start, stop
        self._rest = memoryview(b"")

    def readinto(self, buffer: memoryview, /) -> int:
        if not self._rest and self._start < self._stop:
            reply = self._source.ask(ref=self._ref, start=self._start, stop=self._stop)
            if "expired" in reply:
                raise tp.ExpiredError("the sender no longer has the arrays; send the task again")
            self._rest = memoryview(reply["piece"])
            self._start += len(self._rest)
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count
