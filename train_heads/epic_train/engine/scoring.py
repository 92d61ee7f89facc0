"""Scoring segments with a trained model, from evenly spaced views."""

from contextlib import closing
from dataclasses import replace
from itertools import batched

import numpy as np
import torch
from numpy.typing import NDArray

from epic_common.config import Head, NetworkConfig
from epic_common.errors import EpicError
from epic_common.runtime.progress import create_progress_bar
from epic_common.stores.runs import RunRecord
from epic_train.data.loader import BatchLoader
from epic_train.data.samples import Sample
from epic_train.engine.device_context import DeviceContext
from epic_train.models.model import ActionModel


@torch.no_grad()
def score_segments(
    model: ActionModel,
    record: RunRecord,
    loader: BatchLoader,
    view_count: int,
    context: DeviceContext,
    progress_label: str | None = None,
) -> dict[Head, NDArray[np.float32]]:
    """Return each head's log of the mean probabilities of `view_count` views: (segments, classes).

    Sampling and normalisation come from `record`, never from the config. A progress bar is shown
    only if `progress_label` is given.
    """
    segments = loader.reader.segments
    sampler = replace(loader.reader.sampler, views=view_count)
    scale = NetworkConfig.narrow_type(record.run).crop_scale[1]
    samples = [
        Sample(index, position, scale)
        for index in range(context.rank, len(segments), context.rank_count)
        for position in sampler.list_positions(segments[index])
    ]
    batches = list(batched(samples, context.micro_batch))
    # float64 preserves the order of the classes with the lowest probabilities.
    sums = {
        head: torch.zeros(len(segments), class_count, dtype=torch.float64, device=context.device)
        for head, class_count in record.head_sizes.items()
    }
    model.eval()
    context.broadcast_buffers(model)
    with closing(loader.iter_batches(batches)) as loaded_batches:
        for batch in create_progress_bar(
            loaded_batches,
            progress_label or "",
            len(batches),
            context.is_main and bool(progress_label),
        ):
            with context.create_autocast():
                logits = model(batch.clips, batch.objects)
            for head, probability_sums in sums.items():
                probability_sums.index_add_(0, batch.segments, logits[head].double().softmax(dim=1))
    means = {
        head: context.sum_over_ranks(probability_sums) / probability_sums.sum(dim=1, keepdim=True)
        for head, probability_sums in sums.items()
    }
    if not all(mean.isfinite().all() for mean in means.values()):
        raise EpicError('The model returned non-finite scores. Try precision = "fp32".')
    return {
        head: mean.clamp(min=1e-300).log().float().cpu().numpy() for head, mean in means.items()
    }
