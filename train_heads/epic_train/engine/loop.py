"""The training loop."""

import logging
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import closing, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from epic_common.config import NetworkConfig
from epic_common.models.weights import StateDict
from epic_common.runtime.progress import create_progress_bar
from epic_common.runtime.signals import defer_stop_signals
from epic_common.stores.runs import RunDirectory, RunRecord, get_batch_norm_size
from epic_train.data.labels import compute_accuracy, get_head_labels
from epic_train.data.loader import BatchLoader, ModelBatch
from epic_train.data.schedule import Schedule
from epic_train.engine.checkpoints import Progress, create_divergence_error, save_model
from epic_train.engine.device_context import DeviceContext
from epic_train.engine.scoring import score_segments
from epic_train.engine.tensorboard_logger import TensorBoardLogger
from epic_train.models.batch_norm import SharedStatistics
from epic_train.models.model import ActionModel

log = logging.getLogger("epic.train")

_HEAD_LR_FACTOR = 5
"""Learning-rate multiplier of the fusion and the heads, which are randomly initialised."""
_MAX_GRADIENT_NORM = 5.0
_CHECKPOINT_SECONDS = 600
_GPU_STEPS_BETWEEN_SYNCS = 10


class Trainer:
    """The SGD loop of one rank, with validation, TensorBoard logging and checkpoints."""

    def __init__(
        self,
        model: ActionModel,
        record: RunRecord,
        loader: BatchLoader,
        context: DeviceContext,
        directory: RunDirectory,
    ) -> None:
        self._model = model.move_to_device(context.device)
        self._record = record
        self._loader = loader
        self._context = context
        self._directory = directory
        self._run = run = NetworkConfig.narrow_type(record.run)
        device = context.device
        reader = loader.reader
        batch_norm_size = get_batch_norm_size(run, record)
        self._schedule = Schedule(
            run,
            len(reader.segments),
            context.micro_batch,
            context.rank,
            context.rank_count,
            batch_norm_size,
        )
        self._statistics = (
            SharedStatistics(model) if batch_norm_size and context.rank_count > 1 else None
        )
        labels = get_head_labels(reader.segments, record)
        self._labels = {
            head: torch.from_numpy(indices).to(device) for head, indices in labels.items()
        }
        head_parameters = [*model.fusion.parameters(), *model.heads.parameters()]
        groups: list[dict[str, Any]] = [
            {"params": model.backbone.parameters()},
            {"params": head_parameters},
        ]
        self._optimizer = torch.optim.SGD(
            groups,
            momentum=run.momentum,
            weight_decay=run.weight_decay,
            fused=True,
        )
        self._scaler = torch.amp.GradScaler(device.type, enabled=context.dtype == torch.float16)
        self._replica: Any = model
        if context.rank_count > 1:
            self._replica = DistributedDataParallel(model)
        self._forward = torch.compile(self._replica) if context.compile else self._replica

    def fit(
        self, progress: Progress, momentum: StateDict, validation_loader: BatchLoader | None
    ) -> None:
        """Train from `progress` to the end, then write the finished model."""
        self._restore_optimizer(progress, momentum)
        is_main = self._context.is_main
        with (
            closing(self.iter_batches(progress.step)) as batches,
            closing(TensorBoardLogger(self._directory, progress.step, is_main)) as tensorboard,
            create_progress_bar(
                None,
                self._directory.path.name,
                self._schedule.step_count,
                is_main,
                initial=progress.step,
                unit="steps",
                measures_stage=True,
            ) as progress_bar,
        ):
            while len(progress.history) < self._run.epochs:
                # Save before validating, because a pre-empted job has no time to validate.
                with defer_stop_signals() as stop_event:
                    self._train_epoch(progress, batches, tensorboard, progress_bar, stop_event)
                self._validate(progress, validation_loader, tensorboard)
        if is_main:
            save_model(self._directory.model_path, self._model, self._record, progress, {})
            self._directory.checkpoint_path.unlink(missing_ok=True)
        self._context.wait_for_ranks()

    def iter_batches(self, first_step: int) -> Generator[ModelBatch, None, None]:
        """Yield this rank's micro-batches, from `first_step` to the end of training."""
        return self._loader.iter_batches(self._schedule.iter_samples(first_step))

    def _train_epoch(
        self,
        progress: Progress,
        batches: Iterator[ModelBatch],
        tensorboard: TensorBoardLogger,
        progress_bar: Any,
        stop_event: threading.Event,
    ) -> None:
        """Run the remaining steps of the current epoch, and save checkpoints.

        If `stop_event` is set on any rank, save a checkpoint and raise `KeyboardInterrupt`.
        """
        context = self._context
        schedule = self._schedule
        end_step = (len(progress.history) + 1) * schedule.steps_per_epoch
        steps_between_syncs = _GPU_STEPS_BETWEEN_SYNCS if context.device.type == "cuda" else 1
        save_deadline = time.monotonic() + _CHECKPOINT_SECONDS
        while progress.step < end_step:
            steps = range(progress.step, min(progress.step + steps_between_syncs, end_step))
            device_losses = torch.stack([self.run_step(step, batches) for step in steps])
            # One all-reduce gives all ranks the losses, and the same decision to save or stop.
            flags = device_losses.new_tensor(
                [stop_event.is_set(), time.monotonic() > save_deadline]
            )
            *losses, should_stop, should_save = context.sum_over_ranks(
                torch.cat([device_losses, flags])
            ).tolist()
            for step, loss in zip(steps, losses, strict=True):
                if not np.isfinite(loss):
                    raise create_divergence_error("The loss", step + 1)
                learning_rate = schedule.get_learning_rate(step)
                tensorboard.add_scalars(
                    step + 1, {"train/loss": loss, "train/learning_rate": learning_rate}
                )
            progress.step = steps.stop
            progress.losses += losses
            progress_bar.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
            progress_bar.update(len(steps))
            if progress.step == end_step or should_stop or should_save:
                self._save_checkpoint(progress)
                save_deadline = time.monotonic() + _CHECKPOINT_SECONDS
            if should_stop:
                raise KeyboardInterrupt

    def run_step(self, step: int, batches: Iterator[ModelBatch]) -> Tensor:
        """Run one optimiser step on `batches`, and return this rank's term of the mean loss."""
        context = self._context
        schedule = self._schedule
        model = self._model
        clip_count = len(schedule.get_batch(step))
        micro_batches = schedule.get_micro_batches(step)
        # A per-step seed makes dropout identical in a resumed run and on any number of ranks.
        torch.manual_seed(_derive_seed(self._run.seed, step, 0))
        dropout_masks = functional.dropout(
            torch.ones(clip_count, model.fusion.width), self._run.dropout
        )
        if context.rank:  # Random layers in a plugin must differ between ranks.
            torch.manual_seed(_derive_seed(self._run.seed, step, context.rank))
        learning_rate = schedule.get_learning_rate(step)
        for group, factor in zip(self._optimizer.param_groups, (1, _HEAD_LR_FACTOR), strict=True):
            group["lr"] = learning_rate * factor
        model.train()
        total_loss = torch.zeros((), device=context.device)
        for micro_batch in micro_batches:
            batch = next(batches)
            dropout_mask = dropout_masks[micro_batch.indexes].to(context.device, non_blocking=True)
            if self._statistics:
                groups = torch.tensor(micro_batch.groups).to(context.device, non_blocking=True)
                self._statistics.set_groups(groups, micro_batch.group_count)
            should_sync = micro_batch is micro_batches[-1] or context.rank_count == 1
            with nullcontext() if should_sync else self._replica.no_sync():
                with context.create_autocast():
                    logits = self._forward(batch.clips, batch.objects, dropout_mask)
                losses = [
                    functional.cross_entropy(logits[head], labels[batch.segments], reduction="sum")
                    for head, labels in self._labels.items()
                ]
                loss = sum(losses[1:], losses[0]) / clip_count
                # DDP averages the ranks' gradients, but the loss requires their sum.
                self._scaler.scale(loss * context.rank_count).backward()
            total_loss += loss.detach()
        self._scaler.unscale_(self._optimizer)
        # Clip per group, or the backbone's far larger gradient norm would shrink the head's step.
        for group in self._optimizer.param_groups:
            torch.nn.utils.clip_grad_norm_(group["params"], _MAX_GRADIENT_NORM)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        return total_loss

    def _validate(
        self,
        progress: Progress,
        validation_loader: BatchLoader | None,
        tensorboard: TensorBoardLogger,
    ) -> None:
        """Append the epoch's mean loss and validation metrics to `progress`, and log them."""
        entry = {"loss": float(np.mean(progress.losses))}
        if validation_loader and get_head_labels(validation_loader.reader.segments, self._record):
            scores = score_segments(self._model, self._record, validation_loader, 1, self._context)
            metrics = compute_accuracy(scores, validation_loader.reader.segments, self._record)
            tensorboard.add_scalars(
                progress.step, {f"val/{name}": value for name, value in metrics.items()}
            )
            entry |= {f"val_{name}": value for name, value in metrics.items() if "top" in name}
        progress.losses = []
        progress.history.append(entry)
        if self._context.is_main:
            summary = ", ".join(f"{name} {value:.2f}" for name, value in entry.items())
            log.info("Epoch %d of %d: %s", len(progress.history), self._run.epochs, summary)

    def _restore_optimizer(self, progress: Progress, momentum: StateDict) -> None:
        """Load `momentum` into the optimiser, and `progress.scaler` into the gradient scaler."""
        # A new run gets zero buffers: if fp16 skipped the first step, the buffers that the
        # fused optimiser allocates would stay uninitialised.
        for name, parameter in self._model.named_parameters() if self._run.momentum else ():
            buffer = torch.zeros_like(parameter)
            self._optimizer.state[parameter]["momentum_buffer"] = (
                buffer.copy_(momentum[name]) if momentum else buffer
            )
        if progress.scaler:
            self._scaler.load_state_dict(progress.scaler)

    def _save_checkpoint(self, progress: Progress) -> None:
        if self._context.is_main:
            progress.scaler = self._scaler.state_dict()
            momentum = {
                name: self._optimizer.state[parameter]["momentum_buffer"]
                for name, parameter in self._model.named_parameters()
                if self._run.momentum
            }
            save_model(
                self._directory.checkpoint_path, self._model, self._record, progress, momentum
            )
        self._context.wait_for_ranks()


def _derive_seed(*entropy: int) -> int:
    return int(np.random.SeedSequence(entropy).generate_state(1)[0])
