"""Fine-tuning with mmengine's runner, and mmdetection's losses and metric.

Call `import_mmdet` before importing this module. The runner's checkpoints are pickles that can
execute code and are not written atomically, so `_TrainingHook` writes the checkpoints instead.
"""

import contextlib
import io
import math
import multiprocessing
import tempfile
import threading
import time
import warnings
from pathlib import Path
from typing import Any

import torch
from mmengine.dataset import pseudo_collate
from mmengine.hooks import Hook
from mmengine.runner import Runner

from epic_common.config import Config, FinetuneConfig
from epic_common.errors import EpicError
from epic_common.models.learning_rate import compute_lr_factor
from epic_common.models.weights import load_state_strictly, save_checkpoint
from epic_common.runtime.cluster import get_cpu_count
from epic_common.runtime.hardware import create_autocast, select_device, select_dtype, use_device
from epic_common.runtime.loader import Loader, handle_worker_failures
from epic_common.runtime.progress import create_progress_bar
from epic_common.runtime.signals import defer_stop_signals
from epic_common.video.image_sets import Blob
from epic_extract.finetune.boxes import BoxSet
from epic_extract.finetune.data import AnnotatedImageDataset, ResumableBatchSampler

_WARMUP_FRACTION = 0.05
_CHECKPOINT_INTERVAL_SECONDS = 600
_UNUSED_HOOKS = ("timer", "logger", "param_scheduler", "checkpoint", "sampler_seed")


class _TrainingHook(Hook):  # type: ignore[misc]
    """A hook that sets each step's learning rate and seed, shows progress and saves checkpoints."""

    def __init__(
        self,
        config: FinetuneConfig,
        sampler: ResumableBatchSampler,
        initial_state: dict[str, Any],
        checkpoint_path: Path,
    ) -> None:
        self._config = config
        self._sampler = sampler
        self._initial_state = initial_state
        self._checkpoint_path = checkpoint_path
        self._step: int = initial_state["step"]
        self.stop_event = threading.Event()
        self._next_save_time = time.monotonic() + _CHECKPOINT_INTERVAL_SECONDS
        self.progress_bar = create_progress_bar(
            None, "finetune", sampler.step_count, initial=self._step, unit="steps"
        )

    def before_train(self, runner: Any) -> None:
        # This runs after the runner has initialised the layers that the initial weights omit.
        load_state_strictly(
            runner.model,
            runner.model.state_dict() | self._initial_state["model"],
            "the initial state",
        )
        if "optimizer" in self._initial_state:
            runner.optim_wrapper.optimizer.load_state_dict(self._initial_state["optimizer"])

    def before_train_iter(self, runner: Any, **_: object) -> None:
        torch.manual_seed(self._config.seed * 2**32 + self._step)
        factor = compute_lr_factor(self._step, self._sampler.step_count, _WARMUP_FRACTION)
        for group in runner.optim_wrapper.optimizer.param_groups:
            group["lr"] = self._config.learning_rate * factor

    def after_train_iter(self, runner: Any, outputs: dict[str, Any], **_: object) -> None:
        self._step += 1
        if not math.isfinite(loss := outputs["loss"].item()):
            raise EpicError(
                f"The loss is not finite at step {self._step}. Any earlier checkpoint is kept. "
                "Lower finetune.learning_rate, and pass --overwrite."
            )
        self.progress_bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
        self.progress_bar.update()
        should_stop = self.stop_event.is_set()
        is_epoch_end = self._step % self._sampler.steps_per_epoch == 0
        if should_stop or is_epoch_end or time.monotonic() > self._next_save_time:
            optimizer_state = runner.optim_wrapper.optimizer.state_dict()
            state = {
                "step": self._step,
                "model": runner.model.state_dict(),
                "optimizer": optimizer_state,
            }
            save_checkpoint(self._checkpoint_path, {**state, "epic": self._initial_state["epic"]})
            self._next_save_time = time.monotonic() + _CHECKPOINT_INTERVAL_SECONDS
        if should_stop:
            raise KeyboardInterrupt


def _enable_mixed_precision(model: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Run the backbone and neck of `model` in `dtype`, as they are most of the computation.

    Boxes and losses stay in fp32.
    """
    extract_features = model.extract_feat

    def compute_pyramid(images: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with create_autocast(device, dtype):
            return tuple(level.float() for level in extract_features(images))

    model.extract_feat = compute_pyramid


def train_detector(
    config: Config,
    model: Any,
    initial_state: dict[str, Any],
    boxes: BoxSet,
    blobs: dict[str, Blob],
    checkpoint_path: Path,
    should_train: bool = True,
) -> dict[str, float]:
    """Train `model` in place from `initial_state`, and return its validation mAP in percent.

    `initial_state` has a checkpoint's keys: "step", "model", "epic" and optionally "optimizer".
    The result is empty if `boxes` has no validation images.
    """
    if not should_train:  # Starting after the last step only loads the weights.
        initial_state = {
            **initial_state,
            "step": ResumableBatchSampler(config.finetune, len(boxes.training), 0).step_count,
        }
    settings = config.finetune
    device = select_device(config.hardware.device)
    _enable_mixed_precision(model, device, select_dtype(settings.precision, device))
    worker_count = config.hardware.workers
    if worker_count is None:
        worker_count = min(get_cpu_count() - 1, 8) if device.type == "cuda" else 0

    def create_loader(images: list[Any], sampler: Any, augment: bool) -> Loader:
        dataset = AnnotatedImageDataset(images, blobs, boxes.classes, config.detections, augment)
        return Loader(
            dataset, batch_sampler=sampler, num_workers=worker_count, collate_fn=pseudo_collate
        )

    class DeviceRunner(Runner):  # type: ignore[misc]
        def wrap_model(self, _wrapper: object, model: Any) -> Any:
            return model.to(device)

    sampler = ResumableBatchSampler(settings, len(boxes.training), initial_state["step"])
    hook = _TrainingHook(settings, sampler, initial_state, checkpoint_path)
    optimizer_config = {"type": "SGD", "momentum": 0.9, "weight_decay": 1e-4}
    if settings.optimizer == "adamw":
        optimizer_config = {"type": "AdamW", "weight_decay": 0.05}
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        contextlib.closing(hook.progress_bar),
        contextlib.redirect_stdout(io.StringIO()),  # The runner and pycocotools use stdout.
        warnings.catch_warnings(),
        handle_worker_failures(),
        use_device(device, None, autotune=False),  # Image sizes are random.
    ):
        warnings.simplefilter("ignore")
        runner = DeviceRunner(
            model,
            temporary_directory,
            train_dataloader=create_loader(boxes.training, sampler, augment=True),
            train_cfg={"by_epoch": True, "max_epochs": 1},
            optim_wrapper={
                "optimizer": {**optimizer_config, "lr": settings.learning_rate},
                "clip_grad": {"max_norm": 35},
            },
            test_dataloader=create_loader(
                boxes.validation, [[(index, 0)] for index in range(len(boxes.validation))], False
            ),
            test_cfg={},
            test_evaluator={"type": "CocoMetric", "metric": "bbox"},
            default_hooks=dict.fromkeys(_UNUSED_HOOKS),
            custom_hooks=[hook],
            # The runner sets the process-wide start method, so pass it the current one.
            env_cfg={"mp_cfg": {"mp_start_method": multiprocessing.get_start_method()}},
            default_scope="mmdet",
            randomness={"seed": settings.seed},
            log_level="ERROR",
        )
        try:
            with defer_stop_signals() as hook.stop_event:
                runner.train()
            metrics = runner.test() if boxes.validation else None
        except torch.OutOfMemoryError as error:
            raise EpicError(
                "Out of memory in a fine-tuning step. Lower finetune.batch_size."
            ) from error
        finally:
            # Windows cannot delete an open log file. A later runner may get the same logger.
            for handler in list(runner.logger.handlers):
                runner.logger.removeHandler(handler)
                handler.close()
    if metrics is None:
        return {}
    # CocoMetric returns an empty dict if there are no detections.
    return {name: 100 * metrics.get(f"coco/bbox_{name}", 0.0) for name in ("mAP", "mAP_50")}
