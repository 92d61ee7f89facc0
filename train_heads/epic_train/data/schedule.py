"""The samples and learning rate of each training step, computable without earlier steps."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from epic_common.config import NetworkConfig
from epic_common.errors import EpicError
from epic_common.models.learning_rate import compute_lr_factor
from epic_train.data.samples import Sample


class MicroBatch(NamedTuple):
    """The clips of one rank in one forward and backward pass."""

    indexes: list[int]
    """Index of each clip in the step's batch."""
    groups: list[int]
    """Batch-norm group of each clip, below `group_count`. Empty if the statistics are frozen."""
    group_count: int = 0


class Schedule:
    """A partition of each epoch's segments into batches of nearly equal size.

    `batch_norm_size` is the number of clips that share batch-norm statistics, or 0 if none are
    computed. These groups are independent of `micro_batch` and `rank_count`.
    """

    def __init__(
        self,
        config: NetworkConfig,
        segment_count: int,
        micro_batch: int,
        rank: int = 0,
        rank_count: int = 1,
        batch_norm_size: int = 0,
    ) -> None:
        self._config = config
        self._segment_count = segment_count
        self._micro_batch = micro_batch
        self._batch_norm_size = batch_norm_size
        self._rank = rank
        self._rank_count = rank_count
        self.steps_per_epoch = math.ceil(segment_count / config.batch_size)
        self.step_count = self.steps_per_epoch * config.epochs
        if segment_count // self.steps_per_epoch < rank_count:
            raise EpicError(
                f"The smallest batch has size {segment_count // self.steps_per_epoch}, less than "
                f"the world size of {rank_count}. Increase train.batch_size, or use fewer ranks."
            )
        self._get_epoch_samples = functools.lru_cache(2)(self._sample_epoch)

    def get_learning_rate(self, step: int) -> float:
        return self._config.learning_rate * compute_lr_factor(
            step, self.step_count, self._config.warmup
        )

    def get_batch(self, step: int) -> list[Sample]:
        """Return the samples of `step`, across all ranks."""
        epoch, offset = divmod(step, self.steps_per_epoch)
        return self._get_epoch_samples(epoch)[offset :: self.steps_per_epoch]

    def get_micro_batches(self, step: int) -> list[MicroBatch]:
        """Return this rank's micro-batches in `step`."""
        indexes = range(len(self.get_batch(step)))
        rank_count = self._rank_count
        if not self._batch_norm_size:
            rank_indexes = indexes[self._rank :: rank_count]
            pass_count = math.ceil(len(rank_indexes) / self._micro_batch)
            return [
                MicroBatch(list(rank_indexes[offset::pass_count]), [])
                for offset in range(pass_count)
            ]
        group_count = math.ceil(len(indexes) / self._batch_norm_size)
        micro_batches = []
        for groups in np.array_split(np.arange(group_count), max(group_count // rank_count, 1)):
            clips = [
                (index, group_index)
                for group_index, group in enumerate(groups)
                for index in indexes[group::group_count]
            ]
            clip_indexes, clip_groups = zip(*clips[self._rank :: rank_count], strict=True)
            micro_batches.append(MicroBatch(list(clip_indexes), list(clip_groups), len(groups)))
        return micro_batches

    def iter_samples(self, first_step: int) -> Iterator[list[Sample]]:
        """Yield the samples of each of this rank's micro-batches, from `first_step` to the end."""
        for step in range(first_step, self.step_count):
            batch = self.get_batch(step)
            yield from (
                [batch[index] for index in micro_batch.indexes]
                for micro_batch in self.get_micro_batches(step)
            )

    def _sample_epoch(self, epoch: int) -> list[Sample]:
        """Return one random sample per segment, shuffled, seeded by `config.seed` and `epoch`."""
        config = self._config
        rng = np.random.default_rng([config.seed, epoch])
        order = rng.permutation(self._segment_count).tolist()
        scales = rng.uniform(*config.crop_scale, self._segment_count).tolist()
        random_values = rng.random((self._segment_count, 4)).tolist()
        return [
            Sample(index, position, scale, x, y, config.flip and flip_value < 0.5)
            for index, scale, (position, x, y, flip_value) in zip(
                order, scales, random_values, strict=True
            )
        ]
