"""Linear probe baseline: logistic regression on the frozen features that a stack reads."""

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from epic_common.config import TASKS
from epic_common.video.sources import VideoSources
from epic_train.plan import TrainingPlan

BRANCHES = ("motion", "scene")


def open_pooled_reader(config, dataset):
    """Return the `FeatureReader` of the only run in `config`, for all splits of `dataset`."""
    (run,) = config.get_runs().values()
    return TrainingPlan.from_config(
        config, dataset, VideoSources.from_config(config.data), run
    ).open_reader(*dataset.splits)


def read_probe_features(config, dataset):
    """Return the concatenated features of `BRANCHES` for each segment, by segment key."""
    reader = open_pooled_reader(config, dataset)
    rows = np.hstack([reader.branch_features[name] for name in BRANCHES])
    return {segment.key: row for segment, row in zip(reader.segments, rows, strict=True)}


def fit_probe(features, segments, task):
    """Return a classifier of `task`, fitted on the `features` of `segments`, by segment key."""
    model = make_pipeline(StandardScaler(), LogisticRegression(alpha=10, max_iter=1000))
    return model.fit(
        [features[segment.key] for segment in segments],
        [segment.get_label(task) for segment in segments],
    )


def write_probe_scores(path, features, dataset):
    """Fit the probe on `train`, write its score file for `val` to `path`, and return `path`."""
    train = dataset.get_split("train")
    val = dataset.get_split("val")
    scores = {}
    for task in TASKS:
        model = fit_probe(features, train, task)
        scores[f"{task}_output"] = probabilities = np.zeros((len(val), len(dataset.classes[task])))
        probabilities[:, model.classes_] = model.predict_proba(
            [features[segment.key] for segment in val]
        )
    np.savez(path, narration_id=[segment.id for segment in val], **scores)
    return path
