"""Defines `connect`, and the client that it returns."""

import os
import weakref
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from functools import partial
from numbers import Real
from typing import Any, Self

from feedline._protocol.arguments import rank_and_world_size, whole_number
from feedline._protocol.batch import Batch, concatenate_padded
from feedline._protocol.errors import InvalidRequestError, StateMismatchError
from feedline._protocol.layout import Cursor, Layout, Remainder
from feedline._protocol.releases import split_name
from feedline._protocol.schema import PACKED_ROWS, PipelineInfo, Structure, group_size_in, leaves, nest
from feedline._protocol.state import Ordering, is_early, restore
from feedline._protocol.wire import MAX_KEYS_PER_CALL
from feedline._stream.finder import PipelineFinder
from feedline._stream.live import LiveFeed
from feedline._stream.load import ItemLoader
from feedline._stream.ordered_feed import OrderedFeed
from feedline._stream.resuming import resume_as_released
from feedline._stream.stream import Feed, Stream
from feedline._transport.channels import Credentials, PemPath
from feedline._transport.pool import ServerPool
from feedline._transport.route import Route
from feedline._transport.transfer import Transfer
from feedline.v1 import feedline_pb2 as pb

_LONGEST_TIMEOUT = 1e8  # gRPC's deadlines overflow on infinity.
_PACKED_KEYS_PER_CALL = 64  # One packed row may have thousands of documents.


def connect(
    target: str | Sequence[str] | None = None,
    *,
    token: str | None = None,
    ca: PemPath = None,
    cert: PemPath = None,
    key: PemPath = None,
    insecure: bool | None = None,
    timeout: float = 60,
) -> "Client":
    """Connect to a server, waiting for it if it is still starting.

    Args:
        target: `host:port`, or several in a list or separated by commas. A name with several addresses is several
            servers. Defaults to `FEEDLINE_TARGET`.
        token: A bearer token to send with every call. Defaults to `FEEDLINE_TOKEN`.
        ca: A PEM file of the authority that signed the server's certificate. Turns TLS on.
        cert: A PEM file of this client's certificate, for mutual TLS.
        key: A PEM file of that certificate's private key.
        insecure: Trust the network, and send the token beyond loopback without TLS. Defaults to `FEEDLINE_INSECURE`.
        timeout: How many seconds any call may go without progress.
    """
    if target is None:
        target = os.environ.get("FEEDLINE_TARGET", "")
    given = target.split(",") if isinstance(target, str) else target if isinstance(target, Iterable) else [target]
    addresses = list(dict.fromkeys(filter(None, (str(address).strip() for address in given))))
    if not addresses:
        raise InvalidRequestError(
            'no server was named: pass a target, such as "localhost:50051", or set FEEDLINE_TARGET'
        )
    if not isinstance(timeout, Real) or not timeout > 0:
        raise InvalidRequestError(f"timeout must be a positive number of seconds, not {timeout!r}")
    credentials = Credentials(os.environ.get("FEEDLINE_TOKEN") if token is None else token, ca, cert, key, insecure)
    client = Client(ServerPool(addresses, credentials, min(timeout, _LONGEST_TIMEOUT)))
    try:
        client.pipelines()
    except BaseException:
        client.close()
        raise
    return client


class Client:
    """A connection to Feedline, made by `connect`. Threads may share it."""

    def __init__(self, servers: ServerPool) -> None:
        self._servers = servers
        self._streams: weakref.WeakSet[Stream] = weakref.WeakSet()
        self._warned: set[tuple[str, str]] = set()
        self._finder = PipelineFinder(servers)
        self._streamed: dict[str | None, PipelineInfo] = {}  # Each pipeline as its latest stream found it.
        self._item_loader = ItemLoader(self._finder)

    def pipelines(self) -> dict[str, PipelineInfo]:
        """The pipelines that are served now, by name."""
        return self._finder.fetch()

    def stream(
        self,
        name: str | None = None,
        *,
        batch_size: int | None = None,
        seed: int | None = None,
        epochs: int | None = 1,
        first_epoch: int = 0,
        shuffle: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        remainder: Remainder | None = None,
        state: Mapping[str, Any] | None = None,
        tag: str | None = None,
        _masked: bool = False,  # Set by loaders that keep a filler out of their caller's metrics.
        _usual_batch_size: int | None = None,  # Set by loaders whose framework has a default.
    ) -> Stream:
        """Open an iterator of batches. This waits for a pipeline's cache to fill, unless one rank reads unshuffled.

        Args:
            name: The pipeline. It may be left out if there is only one.
            batch_size: The most rows in one rank's batch. It defaults to that of a tf.data dataset's `batch`.
            seed: Decides the order and every random draw. Defaults to the state's, or 0.
            epochs: The stream ends before epoch `first_epoch + epochs`, whatever the state. With None it never ends.
            first_epoch: The epoch to start at, unless there is a state.
            shuffle: Whether to shuffle. Defaults to the state's setting, or the pipeline's.
            rank: This trainer's number, from 0.
            world_size: How many trainers share each epoch. Give it and `rank` if `WORLD_SIZE` is above 1.
            remainder: With "keep", batches hold only real samples and may be short. "pad" fills up an epoch's last step
                and "drop" leaves it out; both keep one shape, and put a filler in place of a bad sample. The
                default is "keep", or "drop" for a tf.data dataset with `drop_remainder=True`.
            state: A saved `Stream.state_dict()` to go on from, under any batch size and world size.
            tag: A name for this run, which the server's status shows.
        """
        batch_size = None if batch_size is None else whole_number("batch_size", batch_size, 1)
        seed = None if seed is None else whole_number("seed", seed, 0, bits=64)
        epochs = None if epochs is None else whole_number("epochs", epochs, 0, bits=62)
        first_epoch = whole_number("first_epoch", first_epoch, 0, bits=62)
        if shuffle not in (None, True, False):
            raise InvalidRequestError(f"shuffle must be True or False, not {shuffle!r}")
        rank, world_size = rank_and_world_size(rank, world_size)
        tag = "" if tag is None else str(tag)
        # Wrong arguments are refused before any wait for a server.
        Layout(2**62, batch_size or 1, rank, world_size, "keep" if remainder is None else remainder)

        def check(info: PipelineInfo) -> None:
            _check_has_samples(info)
            if state is not None and info.live:
                raise InvalidRequestError(f"{info.name!r} is a live dataset, so it cannot be resumed from a state")
            if state is not None:
                restore(state, info, seed, shuffle)

        try:
            info = self._finder.find(name, check)
            if info.warming is not None:
                in_order = is_early(state) or (state is None and not (info.shuffle if shuffle is None else shuffle))
                info = self._finder.await_samples(info.name, 1 if in_order and world_size == 1 else None, check)
            ordering = Ordering(info, seed or 0, info.shuffle if shuffle is None else bool(shuffle))
            start = Cursor(first_epoch, 0)
            if state is not None:
                ordering, start = restore(state, info, seed, shuffle)
        except StateMismatchError as refusal:
            if state is None:
                raise
            ordering, start = resume_as_released(self._finder, name, state, seed, shuffle, refusal)
            info = ordering.info
        if (batch_size := batch_size or info.batch_size or (1 if info.batched else _usual_batch_size)) is None:
            raise InvalidRequestError(f"give a batch_size, since the pipeline {info.name!r} has none of its own")
        remainder = remainder or ("drop" if info.drop_remainder else "keep")
        layout_of = partial(Layout, batch_size=batch_size, rank=rank, world_size=world_size, remainder=remainder)
        endless = layout_of(2**62)
        feed: Feed
        if info.live:
            feed = LiveFeed(self._servers, info, endless, tag)
        else:
            if start.epoch < first_epoch:
                raise StateMismatchError(f"the state stands in epoch {start.epoch}, before first_epoch={first_epoch}")
            layout_of = partial(layout_of, group_size=group_size_in(info, shuffle=ordering.shuffle))
            if state is not None:
                start = layout_of(info.num_samples or endless.num_samples).advance(start, 0)
            end_epoch = None if epochs is None else first_epoch + epochs
            if not (ordering.shuffle or _masked) and info.num_samples is not None:
                _refuse_fillers(layout_of(info.num_samples), start, end_epoch)
            feed = OrderedFeed(self._finder, ordering, layout_of, end_epoch=end_epoch, tag=tag, warned=self._warned)
        stream = Stream(self._servers, feed, endless, first_epoch=first_epoch, epochs=epochs, start=start)
        self._streams.add(stream)
        self._streamed[name] = self._streamed[split_name(info.name)[0]] = info
        return stream

    def peek(self, name: str | None = None, batch_size: int = 8) -> Batch:
        """The first batch of an unshuffled stream. It is no larger than a group of `aspect_buckets`."""
        if group_size := group_size_in(self._finder.find(name), shuffle=False):
            batch_size = min(whole_number("batch_size", batch_size, 1), group_size)
        with self.stream(name, batch_size=batch_size, shuffle=False, rank=0, world_size=1, remainder="keep") as stream:
            return next(stream)

    def labels(self, name: str | None = None) -> Any:
        """The label of every sample, by id and before any batch steps, or None without labels. No image is decoded."""
        info = self._finder.await_samples(self._as_streamed(name), None, _check_has_samples)
        if info.labels is None:
            return None
        if (num_samples := info.num_samples) is None:
            raise InvalidRequestError(f"{info.name!r} is a live dataset, so its labels only come in batches")

        def rest(batches: int, rows: int) -> pb.ReadLabelsRequest:
            return pb.ReadLabelsRequest(pipeline=info.name, output_fingerprint=info.output_fingerprint, first_id=rows)

        blocks = []
        labels: Structure = info.labels
        with closing(Transfer(Route(self._servers, "ReadLabels", leaves(labels), info), rest, num_samples)) as transfer:
            while not transfer.exhausted:
                blocks.append((payload := transfer.take()).arrays)
                labels = labels if payload.structure is None else payload.structure[1]
        blanks = [spec.blank for spec in leaves(labels)]
        return nest(labels, map(concatenate_padded, zip(*blocks, strict=True), blanks))

    def load(
        self,
        name: str | None,
        requests: Iterable[Any],
        *,
        seed: int = 0,
        position: int | None = None,
        prefetch: int = 2,
    ) -> Generator[Batch, None, None]:
        """Put batches of your own choosing through a pipeline's steps, and yield a `Batch` for each request, in order.

        A bad item raises `BadDataError`, and a file name cannot lead outside the source's root.

        Args:
            name: A pipeline on an `image_folder` or the `on_request` source.
            requests: Lists of items, or pairs of such a list and its labels. An item is a file name under the source's
                root, an encoded image, or a dict of fields. Requests are read lazily.
            seed: Decides the random draws, together with each item's running index.
            position: The first item's running index. By default it goes on from this client's last item.
            prefetch: How many requests are read ahead of the caller. With 0 they go strictly in turn.
        """
        seed, prefetch = whole_number("seed", seed, 0, bits=64), whole_number("prefetch", prefetch, 0, bits=10)
        position = None if position is None else whole_number("position", position, 0, bits=62)
        if isinstance(requests, str | bytes | Mapping) or not isinstance(requests, Iterable):
            raise InvalidRequestError('requests must be an iterable of lists, such as [["a.jpg", "b.jpg"]]')
        self._servers.check_usable()
        info = None if name is None else self._finder.latest.get(name)  # A script may call this for every step.
        if info is None or info.warming is not None:
            info = self._finder.await_samples(name, None)
        return self._item_loader.load(info, iter(requests), seed, position, prefetch)

    def keys(self, name: str | None, ids: Iterable[int]) -> list[str]:
        """Where samples come from: for each id, a path relative to the source's root, or `file:row`.

        A packed row's key names its documents, with ` + ` between them.

        The ids mean what they meant in this client's latest stream of the pipeline. While its cache is being
        filled, this waits until the samples are there.
        """
        if not isinstance(ids, Iterable):
            raise InvalidRequestError(f"ids must be a list of sample ids, not {ids!r}")
        numbers = [whole_number("a sample id", number, 0, bits=63) for number in ids]
        keys: list[str] = []
        order = info.order_fingerprint if (info := self._streamed.get(name)) and info.warming is None else None
        if order is None and numbers:
            info = self._finder.await_samples(name, max(numbers) + 1)
        is_packed = info is not None and PACKED_ROWS in info.order_fingerprint
        for start in range(0, len(numbers), step := _PACKED_KEYS_PER_CALL if is_packed else MAX_KEYS_PER_CALL):
            request = pb.GetKeysRequest(
                pipeline=self._as_streamed(name), ids=numbers[start : start + step], order_fingerprint=order
            )
            keys += pb.GetKeysResponse.FromString(self._servers.call("GetKeys", request)).keys
        return keys

    def _as_streamed(self, name: str | None) -> str | None:
        """The name to ask for ids by. A stream that an earlier release began may have that release's ids."""
        return info.name if (info := self._streamed.get(name)) and split_name(info.name)[1] else name

    def close(self) -> None:
        """Close the connection and all of its streams."""
        for stream in list(self._streams):
            stream.close()
        self._servers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a client cannot be pickled or copied; call feedline.connect() in the other process")


def _refuse_fillers(layout: Layout, start: Cursor, end_epoch: int | None) -> None:
    """Raise if an epoch of the stream is bound to have a filler. An unshuffled stream is usually read for metrics."""
    for epoch, position in (start, Cursor(start.epoch + 1, 0)):
        if end_epoch is None or epoch < end_epoch:
            layout.refuse_filler(position)


def _check_has_samples(info: PipelineInfo) -> None:
    if info.on_request:
        raise InvalidRequestError(f"the pipeline {info.name!r} has no samples of its own; use client.load()")
