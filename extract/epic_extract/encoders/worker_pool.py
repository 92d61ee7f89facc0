"""Scheduling of concurrently encoded clips on one device."""

import itertools
import math
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import torch
from numpy.typing import NDArray

from epic_common.runtime.cluster import get_cpu_count
from epic_common.runtime.threads import iterate_in_threads
from epic_extract.encoders.frame_source import DecodedBatch

_MAX_WORKERS = 8
"""A limit on memory use, as each worker holds one clip's activations."""
_MAX_IDLE_FRACTION = 0.15


class EncoderWorkerPool:
    """The concurrency limits for encoding `clip_count` clips on `device`.

    A CPU is about 20% faster with one clip per core than with all cores on one clip, where the
    cores synchronise after each layer. A GPU has one worker, which several reader threads supply.
    """

    def __init__(self, device: torch.device, clip_count: int, workers: int | None) -> None:
        self._core_count = core_count = torch.get_num_threads()
        if device.type == "cuda":
            self.worker_count = 1
            self.reader_count = workers or min(get_cpu_count(), _MAX_WORKERS)
        else:
            divisors = (
                divisor
                for divisor in range(1, min(core_count, _MAX_WORKERS) + 1)
                if core_count % divisor == 0
            )
            candidates = (
                divisor
                for divisor in divisors
                if -clip_count % divisor <= _MAX_IDLE_FRACTION * clip_count
            )
            self.worker_count = self.reader_count = workers or max(candidates)
        self._worker_semaphore = threading.Semaphore(self.worker_count)
        self._reader_semaphore = threading.Semaphore(self.reader_count)

    def shard_clips[Clip](
        self, clips: Sequence[Clip], max_batch_size: int
    ) -> list[list[tuple[Clip, ...]]]:
        """Split `clips` into one shard for each reader, in batches of at most `max_batch_size`.

        The clips of a shard are adjacent, which makes decoding faster.
        """
        if not clips:
            return []
        round_count = math.ceil(len(clips) / self.worker_count / max_batch_size)
        batches = list(
            itertools.batched(clips, math.ceil(len(clips) / self.worker_count / round_count))
        )
        reader_count = min(self.reader_count, len(batches))
        boundaries = (len(batches) * index // reader_count for index in range(reader_count + 1))
        return [batches[start:stop] for start, stop in itertools.pairwise(boundaries)]

    def compute_batches(
        self, shards: Sequence[Generator[DecodedBatch]]
    ) -> Generator[tuple[DecodedBatch, NDArray[Any]]]:
        """Yield each batch of `shards` with its rows, in any order, and then close `shards`.

        If there are fewer shards than readers, several readers take turns to decode one shard.
        """
        locks = [threading.Lock() for _ in shards]

        def process_shard(shard_index: int) -> Generator[tuple[DecodedBatch, NDArray[Any]]]:
            with self.acquire_reader_slot():
                while True:
                    with locks[shard_index]:
                        batch = next(shards[shard_index], None)
                    if batch is None:
                        return
                    with self._worker_semaphore:
                        rows = batch.consumer.compute_rows(batch.clips)
                    yield batch, rows

        shard_indices = itertools.islice(itertools.cycle(range(len(shards))), self.reader_count)
        with ExitStack() as stack:
            for shard in shards:
                stack.enter_context(closing(shard))
            yield from iterate_in_threads(
                process_shard, list(shard_indices), self.reader_count, self.reader_count
            )

    @contextmanager
    def acquire_reader_slot(self) -> Iterator[None]:
        """Acquire a reader slot, and limit the calling thread to its fraction of the cores.

        The caller must be a new thread.
        """
        with self._reader_semaphore:
            torch.get_num_threads()  # Otherwise lazy initialisation would undo the next line.
            torch.set_num_threads(math.ceil(self._core_count / self.reader_count))
            try:
                yield
            finally:  # New threads inherit the last count that any thread has set.
                torch.set_num_threads(self._core_count)
