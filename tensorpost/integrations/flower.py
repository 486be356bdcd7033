"""Flower's `ArrayRecord`s as tensorpost messages.

Between the nodes, a record holds one `Array` whose `stype` is "tensorpost" and whose data is a
message of all the record's arrays. Stock strategies and apps call `Array.numpy()`, which takes
only Flower's own `stype`, so `Mod` and `Strategy` unpack each record before those see it.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

import tensorpost as tp

try:
    from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, RecordDict
    from flwr.serverapp import Grid
    from flwr.serverapp import strategy as strategies
except ImportError as error:
    raise ImportError('this module needs Flower: pip install "tensorpost[flower]"') from error

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray
    from typing_extensions import Unpack

__all__ = ["Mod", "Strategy", "array_record"]

_STYPE, _FLOWER_STYPE = "tensorpost", "numpy.ndarray"
_log = logging.getLogger("tensorpost")


def array_record(state_dict: Mapping[str, object]) -> ArrayRecord:
    """Like `ArrayRecord(state_dict)`, but it also takes bfloat16 and float8.

    Use it for the reply of a client that has the `Mod`, and for a `Strategy`'s `initial_arrays`.

    Args:
        state_dict: Tensors or numpy arrays by name. They are copied.
    """
    return ArrayRecord(_packed(dict(state_dict), {}))


def _packed(arrays: Mapping[str, object], options: tp.EncodeOptions) -> dict[str, Array]:
    message = tp.encode(arrays, **options)
    return {_STYPE: Array("uint8", (len(message),), _STYPE, message)}


def _foreign(record: ArrayRecord) -> dict[str, Array]:
    """Return the arrays that the app serialized in its own way, which pass as they are."""
    return {name: a for name, a in record.items() if a.stype not in (_STYPE, _FLOWER_STYPE)}


def _is_packed(record: ArrayRecord) -> bool:
    return any(array.stype == _STYPE for array in record.values())


def _is_narrow(array: NDArray[np.generic]) -> bool:
    """Tell whether it has a dtype such as bfloat16, which Flower's own `stype` cannot hold."""
    return bool(array.dtype.type.__module__ == "ml_dtypes")


def _converted(content: RecordDict, convert: Callable[[ArrayRecord], ArrayRecord]) -> RecordDict:
    """Convert the array records into a new dict, since a strategy keeps using the old one."""
    return RecordDict(
        {
            name: convert(record) if isinstance(record, ArrayRecord) else record
            for name, record in content.items()
        }
    )


class _Converter:
    """Packs and unpacks records with one set of options."""

    def __init__(self, limits: tp.Limits | None, **options: Unpack[tp.EncodeOptions]) -> None:
        tp.decode(tp.encode(None, **options), limits=limits)  # refuses a wrong option now
        self._limits, self._options = limits, options

    def arrays(self, record: ArrayRecord) -> dict[str, NDArray[np.generic]]:
        """Return the record's numpy arrays, whether it is packed or not."""
        arrays = {}
        for name, array in record.items():
            if array.stype == _FLOWER_STYPE:
                arrays[name] = array.numpy()
            elif array.stype == _STYPE:
                arrays.update(self._decode(array.data))
        return arrays

    def _decode(self, message: bytes) -> dict[str, NDArray[np.generic]]:
        arrays = tp.decode(message, arrays="numpy", limits=self._limits)
        if not isinstance(arrays, dict) or not all(
            type(name) is str and type(array) is np.ndarray and not array.dtype.hasobject
            for name, array in arrays.items()
        ):
            raise tp.DecodeError("an ArrayRecord must hold only dense arrays, by name")
        return arrays

    def pack(
        self, record: ArrayRecord, dtypes: Mapping[str, DTypeLike] | None = None
    ) -> ArrayRecord:
        arrays = self.arrays(record)
        for name, dtype in (dtypes or {}).items():
            if name in arrays:
                arrays[name] = arrays[name].astype(dtype)
        return ArrayRecord(_packed(arrays, self._options) | _foreign(record))

    def unpack(self, record: ArrayRecord) -> ArrayRecord:
        """Return an ordinary record. Narrow floats become float32, which holds them exactly."""
        if not _is_packed(record):
            return record
        arrays = {
            name: Array(array.astype(np.float32) if _is_narrow(array) else array)
            for name, array in self.arrays(record).items()
        }
        return ArrayRecord(arrays | _foreign(record))


class Mod:
    """A client mod. The app sees ordinary records, with bfloat16 and float8 as float32.

    A server without the `Strategy` wrapper gets ordinary records in reply. Put this mod first in
    the list, so that the others see ordinary records too.

    Args:
        compress: Compress the replies' arrays, without loss.
        quantize: Send the replies' floats in 8 or 4 bits each. This loses precision.
        limits: The `Limits` that each received record must keep.

    Example:
        `app = ClientApp(mods=[Mod(quantize=8)])`
    """

    def __init__(
        self,
        *,
        compress: bool = False,
        quantize: int | None = None,
        limits: tp.Limits | None = None,
    ) -> None:
        self._converter = _Converter(limits, compress=compress, quantize=quantize)

    def __call__(
        self, message: Message, context: Context, call_next: Callable[[Message, Context], Message]
    ) -> Message:
        """Unpack the message's records, call the app, and pack those of its reply."""
        packed = any(map(_is_packed, message.content.array_records.values()))
        message.content = _converted(message.content, self._converter.unpack)
        reply = call_next(message, context)
        if reply.has_content():
            convert = self._converter.pack if packed else self._converter.unpack
            reply.content = _converted(reply.content, convert)
        return reply


class Strategy(strategies.Strategy):  # type: ignore[misc]
    """Wraps a strategy, for clients that have the `Mod`.

    The wrapped strategy sees ordinary records, with bfloat16 and float8 as float32, and so does
    `evaluate_fn`. An array that has such a dtype in `initial_arrays` is sent in it in every round.
    A reply that cannot be decoded is left out, with a warning in the log. A strategy that defines
    `start` runs its own.

    Args:
        strategy: Any strategy of `flwr.serverapp.strategy`, or one of your own.
        compress: Compress the global model, without loss.
        quantize: Send the global model's floats in 8 or 4 bits each. This loses precision.
        limits: The `Limits` that each received record must keep.

    Example:
        `Strategy(FedAvg()).start(grid, array_record(model.state_dict()), num_rounds=3)`
    """

    def __init__(
        self,
        strategy: strategies.Strategy,
        *,
        compress: bool = False,
        quantize: int | None = None,
        limits: tp.Limits | None = None,
    ) -> None:
        if not isinstance(strategy, strategies.Strategy):
            raise TypeError("wrap an instance of a flwr.serverapp.strategy class, such as FedAvg()")
        self._strategy = strategy
        self._converter = _Converter(limits, compress=compress, quantize=quantize)
        self._dtypes: dict[str, DTypeLike] = {}

    def start(
        self, grid: Grid, initial_arrays: ArrayRecord, *args: object, **kwargs: object
    ) -> Any:
        """Run the rounds. It takes the arguments of the wrapped strategy's `start`."""
        arrays = self._converter.arrays(initial_arrays)
        self._dtypes = {name: array.dtype for name, array in arrays.items() if _is_narrow(array)}
        del arrays
        initial_arrays = self._converter.unpack(initial_arrays)
        if getattr(self._strategy.start, "__func__", None) is strategies.Strategy.start:
            return super().start(grid, initial_arrays, *args, **kwargs)
        # Its own loop calls its own methods and not ours, so the grid packs and unpacks instead.
        return self._strategy.start(_PackingGrid(grid, self), initial_arrays, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """The wrapped strategy's own settings and methods are reached through the wrapper too."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._strategy, name)

    def summary(self) -> None:
        """Log the wrapped strategy's settings."""
        self._strategy.summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Return the wrapped strategy's messages, with their records packed."""
        return self._pack(self._strategy.configure_train(server_round, arrays, config, grid))

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Return the wrapped strategy's messages, with their records packed."""
        return self._pack(self._strategy.configure_evaluate(server_round, arrays, config, grid))

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Any:
        """Unpack the replies, and let the wrapped strategy aggregate them."""
        return self._strategy.aggregate_train(server_round, self._unpack(replies))

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> Any:
        """Unpack the replies, and let the wrapped strategy aggregate them."""
        return self._strategy.aggregate_evaluate(server_round, self._unpack(replies))

    def _pack(self, messages: Iterable[Message]) -> list[Message]:
        # The nodes' messages usually share one record, which is packed once. It is held here so
        # that no other record can get its id.
        done: dict[int, tuple[ArrayRecord, ArrayRecord]] = {}

        def pack(record: ArrayRecord) -> ArrayRecord:
            if id(record) not in done:
                done[id(record)] = record, self._converter.pack(record, self._dtypes)
            return done[id(record)][1]

        messages = list(messages)
        for message in messages:
            message.content = _converted(message.content, pack)
        return messages

    def _unpack(self, replies: Iterable[Message]) -> list[Message]:
        unpacked = []
        for reply in replies:
            try:
                if reply.has_content():
                    reply.content = _converted(reply.content, self._converter.unpack)
            except tp.TensorpostError as error:
                _log.warning("left out the reply of node %d: %s", reply.metadata.src_node_id, error)
            else:
                unpacked.append(reply)
        return unpacked


class _PackingGrid:
    """A grid whose user sees only ordinary records."""

    def __init__(self, grid: Grid, wrapper: Strategy) -> None:
        self._grid, self._pack, self._unpack = grid, wrapper._pack, wrapper._unpack

    def __getattr__(self, name: str) -> object:
        return getattr(self._grid, name)

    def send_and_receive(self, messages: Iterable[Message], **options: object) -> list[Message]:
        return self._unpack(self._grid.send_and_receive(self._pack(messages), **options))

    def push_messages(self, messages: Iterable[Message]) -> object:
        return self._grid.push_messages(self._pack(messages))

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return self._unpack(self._grid.pull_messages(message_ids))
