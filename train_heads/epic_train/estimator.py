"""The interface of a trainable model, and its registry. This module does not import PyTorch."""

from abc import ABC, abstractmethod
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from numpy.typing import NDArray

from epic_common.config import HardwareConfig, Head, NetworkConfig, RunConfig, StackConfig
from epic_common.models.plugins import Plugins
from epic_common.stores.runs import RunDirectory, RunRecord
from epic_train.data.feature_reader import FeatureReader
from epic_train.plan import TrainingPlan

if TYPE_CHECKING:
    from epic_train.timeline.model import TimelineModel

HeadScores = dict[Head, NDArray[np.float32]]
"""Log-probabilities (segments, classes) of each head."""

ESTIMATORS: dict[type[RunConfig], str] = {
    NetworkConfig: "epic_train.engine.estimator:NetworkEstimator",
    StackConfig: "epic_train.stack.estimator:StackEstimator",
}
"""`module:class` of the estimator for each type of config."""


class Estimator(ABC):
    """A run's model. `fit` or `load` sets `record`, and must precede any prediction.

    The config, which extraction also reads, states the stores that the model requires.
    """

    IS_DISTRIBUTED: ClassVar[bool] = False
    """Whether every rank of torchrun participates. If not, only rank 0 is called."""

    record: RunRecord
    timeline_model: "TimelineModel | None" = None

    def __init__(
        self, run: RunConfig, hardware: HardwareConfig, plugins: Plugins, joins_ranks: bool = True
    ) -> None:
        self._joins_ranks = joins_ranks
        self._run = run
        self._hardware = hardware
        self._plugins = plugins

    @abstractmethod
    def fit(
        self,
        plan: TrainingPlan,
        directory: RunDirectory,
        checkpoint: Path | None,
        validation_reader: FeatureReader | None,
    ) -> None:
        """Train on `plan.training`, from `checkpoint` if given, and write the model file.

        `validation_reader` is only for progress reports. It must not affect the model.
        """

    @abstractmethod
    def load(self, path: Path) -> None:
        """Load the model that `fit` wrote to `path`."""

    @abstractmethod
    def predict_log_proba(self, reader: FeatureReader, view_count: int, title: str) -> HeadScores:
        """Score `reader.segments` from up to `view_count` clips each. `title` labels progress."""

    def synchronize_ranks(self) -> None:  # noqa: B027
        """Wait until every participating rank has called this method."""


def create_estimator(
    run: RunConfig, hardware: HardwareConfig, plugins: Plugins, joins_ranks: bool = True
) -> Estimator:
    """Import and instantiate the `ESTIMATORS` entry for the type of `run`.

    `joins_ranks` is whether all of torchrun's ranks call it with the same data, and share the work.
    """
    estimator: Estimator = resolve_name(ESTIMATORS[type(run)])(run, hardware, plugins, joins_ranks)
    return estimator
