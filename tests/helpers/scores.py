"""A test project with annotations and seeded scores, but no videos."""

import numpy as np
import pytest

from epic_common.stores.requirements import resolve_requirements
from epic_common.stores.runs import RunRecord, serialize_run_settings
from epic_common.stores.scores import ScoresRecord, write_scores
from epic_manifests.dataset import count_named_pairs, load_dataset
from helpers.projects import HEADER, Project

VERB_COUNT = 7
NOUN_COUNT = 9


def compute_softmax(scores):
    return np.exp(scores) / np.exp(scores).sum(axis=1, keepdims=True)


class LabelledProject(Project):
    """A project with 200 labelled segments in each of `train` and `val`, and no videos."""

    def __init__(self, directory):
        super().__init__(directory)
        rng = np.random.default_rng(0)
        self.pairs = {}
        for split in ("train", "val"):
            verbs = np.r_[np.arange(NOUN_COUNT) % VERB_COUNT, rng.integers(VERB_COUNT, size=191)]
            nouns = np.r_[
                np.arange(NOUN_COUNT), (verbs[NOUN_COUNT:] + rng.integers(3, size=191)) % NOUN_COUNT
            ]
            self.pairs[split] = np.c_[verbs, nouns]
            rows = [
                f"{split}{row},{split}-{row // 20},{row},{row + 1},v{verb},n{noun}"
                for row, (verb, noun) in enumerate(self.pairs[split])
            ]
            (directory / f"{split}.csv").write_text("\n".join([f"{HEADER},verb,noun", *rows, ""]))
        (directory / "epic.toml").write_text(
            '[data]\nsplits = { train = "train.csv", val = "val.csv" }\n'
        )
        self.ids = np.array([f"val{row}" for row in range(200)])

    def generate_logits(self, seed):
        """Return noisy verb and noun logits for `val`, biased towards the true labels."""
        rng = np.random.default_rng(seed)
        verbs, nouns = self.pairs["val"].T
        return {
            "verb_output": rng.normal(size=(200, VERB_COUNT)) + 1.5 * np.eye(VERB_COUNT)[verbs],
            "noun_output": rng.normal(size=(200, NOUN_COUNT)) + 1.5 * np.eye(NOUN_COUNT)[nouns],
        }

    def save_scores(self, **arrays):
        """Write `arrays` and the `val` ids to scores.npz, and return a list with its path."""
        np.savez(self.folder / "scores.npz", **{"narration_id": self.ids} | arrays)
        return [self.folder / "scores.npz"]

    def add_run(self, name, task, seed, splits=("train",), scored_split="val"):
        """Create a finished run trained on `splits`, with seeded scores for `scored_split`."""
        from safetensors.numpy import save_file

        config = self.config(train={"splits": splits})
        dataset = load_dataset(config.data)
        segments = dataset.get_segments(splits)
        record = RunRecord(
            settings=serialize_run_settings(config.get_default_run(task)),
            models=resolve_requirements(config, config.get_default_run(task)).models,
            classes={task: dataset.classes[task]},
            object_width=0, mean=(), std=(), frozen_batch_norm=False, training_data="",
            labels={task: dataset.compute_labels_digest(splits, task)},
            trained_on=[segment.key for segment in segments],
            pairs=count_named_pairs(dataset, segments),
        )  # fmt: skip
        run_directory = self.work / "runs" / name
        scores = np.log(compute_softmax(self.generate_logits(seed)[f"{task}_output"]))
        scores_record = ScoresRecord(model=record, views=1, segments="", videos={})
        write_scores(
            run_directory / f"scores/{scored_split}.npz",
            scores_record,
            dataset.get_split(scored_split),
            {task: scores},
        )
        save_file({}, run_directory / "model.safetensors", {"epic": record.to_json()})


def approximate_metrics(metrics):
    """Wrap `metrics` in `pytest.approx`, because rounding the scores changes the ECE."""
    return {target: pytest.approx(values, abs=1e-6) for target, values in metrics.items()}
