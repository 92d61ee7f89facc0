"""The paper's estimator: a network that is trained by gradient descent, on one or more ranks."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import torch

from epic_common.config import CLIP, NetworkConfig
from epic_common.files import check_disk_space
from epic_common.models.plugins import Plugins
from epic_common.models.weights import StateDict
from epic_common.runtime.hardware import get_precision_name
from epic_common.stores.runs import RunDirectory, RunRecord, get_batch_norm_size, read_run_record
from epic_train.data.feature_reader import FeatureReader
from epic_train.data.loader import BatchLoader
from epic_train.engine.checkpoints import Progress, load_model, read_progress
from epic_train.engine.device_context import (
    DeviceContext,
    get_reference_batch_size,
    open_device_context,
    use_device_context,
)
from epic_train.engine.loop import Trainer
from epic_train.engine.scoring import score_segments
from epic_train.estimator import Estimator, HeadScores
from epic_train.models.activations import count_activations
from epic_train.models.backbones.pretrained import WeightsMetadata, load_pretrained
from epic_train.models.batch_norm import iter_batch_norms
from epic_train.models.model import ActionModel
from epic_train.plan import TrainingPlan

log = logging.getLogger("epic.train")


class NetworkEstimator(Estimator):
    """The estimator of a `NetworkConfig`: a backbone, a fusion and linear heads."""

    IS_DISTRIBUTED = True

    _model: ActionModel
    _validation_loader: BatchLoader | None = None
    """The loader from `fit`, reused for scoring because it may cache all of a split's features."""

    def fit(
        self,
        plan: TrainingPlan,
        directory: RunDirectory,
        checkpoint: Path | None,
        validation_reader: FeatureReader | None,
    ) -> None:
        momentum: StateDict = {}
        if checkpoint:
            self._model, self.record, momentum = load_model(checkpoint, self._plugins)
        else:
            self._model, self.record = create_network(plan)
        context = self._context
        # Weights and momentum, and a second copy of both while a checkpoint is replaced.
        checkpoint_bytes = 2 * sum(tensor.nbytes for tensor in self._model.state_dict().values())
        check_disk_space(directory.path, checkpoint_bytes * (1 if checkpoint else 2))
        if context.is_main:
            self._plugins.save_sources(plan.requirements.models, directory.path / "code")
        context.wait_for_ranks()
        with self._use_device():
            progress = read_progress(checkpoint) if checkpoint else Progress()
            training_loader = self._create_loader(plan.training)
            self._log_start(progress)
            if training_loader.cached_features is not None and not checkpoint:
                self._model.backbone.fit(training_loader.cached_features)
            self._validation_loader = (
                self._create_loader(validation_reader) if validation_reader else None
            )
            trainer = Trainer(self._model, self.record, training_loader, context, directory)
            trainer.fit(progress, momentum, self._validation_loader)
        if context.is_main:
            self.record = read_run_record(directory.model_path)

    def load(self, path: Path) -> None:
        self._model, self.record, _ = load_model(path, self._plugins)
        self._model.move_to_device(self._context.device)

    def predict_log_proba(self, reader: FeatureReader, view_count: int, title: str) -> HeadScores:
        with self._use_device():
            loader = self._validation_loader
            if not (loader and loader.reader is reader):
                loader = self._create_loader(reader)
            return score_segments(
                self._model, self.record, loader, view_count, self._context, title
            )

    def synchronize_ranks(self) -> None:
        self._context.wait_for_ranks()

    @cached_property
    def _context(self) -> DeviceContext:
        """The device context, with a micro-batch sized for the model, which must be loaded."""
        run = NetworkConfig.narrow_type(self._run)
        activation_count = count_activations(run, self._model.backbone, self.record.encoder)
        context = open_device_context(self._hardware, run, self._joins_ranks)
        return context.fit_micro_batch(run, activation_count)

    @contextmanager
    def _use_device(self) -> Iterator[None]:
        """Activate the device, and restore the caller's random state on exit."""
        device = self._context.device
        with (
            torch.random.fork_rng([device] * (device.type == "cuda")),
            use_device_context(self._context),
        ):
            yield

    def _create_loader(self, reader: FeatureReader) -> BatchLoader:
        return BatchLoader(reader, self.record, self._context, self._model.reads_boxes)

    def _log_start(self, progress: Progress) -> None:
        record = self.record
        context = self._context
        if context.is_main:
            micro_batch = get_batch_norm_size(record.run, record) or context.micro_batch
            classes = ", ".join(
                f"{class_count} {head}s" for head, class_count in record.head_sizes.items()
            )
            log.info(
                "%s + %s on %d segments, %s; %d × %s, %s, a micro-batch of %d%s%s.",
                *(record.run.summary[0], record.run.fusion, len(record.trained_on), classes),
                *(
                    context.rank_count,
                    context.device.type,
                    get_precision_name(context.dtype),
                    micro_batch,
                ),
                ", frozen batch-norm statistics" if record.frozen_batch_norm else "",
                f"; resuming from step {progress.step}" if progress.step else "",
            )


def create_network(plan: TrainingPlan) -> tuple[ActionModel, RunRecord]:
    """Return the network with its pretrained weights, and the record to save it with."""
    run = NetworkConfig.narrow_type(plan.run)
    encoder = plan.training.get_encoder_metadata(CLIP) if run.features else None
    finetuned_spec = run.encoder if run.decodes_clips else None
    if finetuned_spec:
        from epic_common.models.encoders import describe_encoder, load_encoder

        encoder = describe_encoder(finetuned_spec)
    record = plan.create_record()
    widths = record.object_width, plan.training.clip_width
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(run.seed)
        model = ActionModel(
            run, record.head_sizes, *widths, encoder, Plugins.from_config(plan.config)
        )
        if encoder:
            metadata = WeightsMetadata(tuple(encoder.mean), tuple(encoder.std))
        else:
            metadata = load_pretrained(model.backbone, run)
        if finetuned_spec and encoder:
            model.backbone = load_encoder(finetuned_spec, encoder)
        updates = {"encoder": encoder, "clip_width": widths[1], **metadata._asdict()}
        if any(iter_batch_norms(model)):
            updates["reference_batch"] = get_reference_batch_size(
                count_activations(run, model.backbone, encoder)
            )
    record = record.model_copy(update=updates)
    model.has_frozen_statistics = bool(record.reference_batch) and not get_batch_norm_size(
        run, record
    )
    return model, record.model_copy(update={"frozen_batch_norm": model.has_frozen_statistics})
