"""The specification of a predictor: its models and their locations, its classes and its prior."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import BaseModel

from epic_common.config import ClipFeaturesConfig, Config, Prior, Task
from epic_common.errors import EpicError
from epic_common.files import compute_digest
from epic_common.models.references import DETECTOR, DETECTOR_WEIGHTS, ModelRef
from epic_common.stores.artifacts import Artifact
from epic_common.stores.requirements import resolve_model_path
from epic_common.stores.runs import RunRecord, get_run_directory
from epic_ensemble.actions import PairPrior
from epic_ensemble.combiner import Combiner
from epic_ensemble.ensemble import Ensemble
from epic_workflow.choices import PriorChoice, choose_prior

_LOCATION_FIELDS = {
    DETECTOR: "detector",
    DETECTOR_WEIGHTS: "detector_weights",
    "backbone": "encoder",
}
"""The field of `MemberSpec` for each config key's location. Other keys belong in `branches`."""


class MemberSpec(BaseModel):
    """An ensemble member: one run for one task, with the locations of the models it records."""

    name: str
    task: Task
    weight: float
    temperature: float = 1
    scores_actions: bool = False
    views: int
    model: str
    detector: str | None = None
    detector_weights: str | None = None
    encoder: str | None = None
    branches: dict[str, str] = {}
    """The location of each of a stack's encoders, by branch name."""
    micro_batch: int | None = None
    detector_batch: int | None = None
    clip_features: ClipFeaturesConfig | None = None

    @property
    def locations(self) -> dict[str, str]:
        """The location of each pretrained model that prediction loads, by config key."""
        fields = {key: getattr(self, field) for key, field in _LOCATION_FIELDS.items()}
        fields |= {f"branches.{name}.backbone": path for name, path in self.branches.items()}
        return {key: location for key, location in fields.items() if location}

    def relocate(self, model_path: str, locations: Mapping[str, str]) -> Self:
        """Return a copy that has this `model_path` file and these `locations`."""
        changes = {field: locations.get(key) for key, field in _LOCATION_FIELDS.items()}
        branches = {
            key.split(".")[1]: path
            for key, path in locations.items()
            if key not in _LOCATION_FIELDS
        }
        return self.model_copy(update={"model": model_path, "branches": branches, **changes})

    def apply_to_record(self, record: RunRecord) -> RunRecord:
        """Return a copy of `record` with this member's model locations and batch sizes."""
        models = dict(record.models)
        for key, location in self.locations.items():
            ref = models.get(key) or ModelRef(location=location)
            # A published model has no digest, but its local copy in a bundle requires one.
            digest = ref.digest or (
                compute_digest(location) if Path(location).is_absolute() else ""
            )
            revision = record.revisions[0] if key == DETECTOR_WEIGHTS else ref.revision
            models[key] = ModelRef(location=location, digest=digest, revision=revision)
        detections = record.settings.get("detections", {}) | {"batch_size": self.detector_batch}
        sizes = {"micro_batch": self.micro_batch, "detections": detections}
        return record.model_copy(update={"models": models, "settings": record.settings | sizes})


class PairPriorSpec(BaseModel):
    """The serialisable form of a `PairPrior`."""

    verbs: list[int]
    nouns: list[int]
    log_weights: list[float]
    class_biases: tuple[list[float], list[float]] | None


class BundleSpec(Artifact):
    """The members, classes and prior of a predictor. A bundle stores it as `bundle.json`."""

    FORMAT = "epic-bundle"

    parts: list[MemberSpec]
    classes: dict[Task, tuple[str, ...]]
    prior: Prior | None
    pairs: PairPriorSpec | None
    files: dict[str, str] = {}
    """The digest of each file in a bundle, by relative path."""
    card: str = ""
    """The digest of the model card as exported. The user may edit the card."""

    @property
    def inputs(self) -> dict[str, Any]:
        return {f"the file {name}": digest for name, digest in self.files.items()}

    def compute_identity(self, records: Mapping[str, RunRecord]) -> str:
        """Return a digest of everything that affects the scores. Model locations are excluded."""
        fields = {"task", "weight", "temperature", "scores_actions", "views"}
        members = [
            [records[member.name].identity, member.model_dump(include=fields)]
            for member in self.parts
        ]
        return compute_digest([members, self.model_dump(mode="json", include={"classes", "pairs"})])

    @property
    def combiner(self) -> Combiner:
        """The combiner with the members' weights and temperatures, and the prior."""
        members_by_task = {
            task: [member for member in self.parts if member.task == task] for task in self.classes
        }
        prior = None
        if pairs := self.pairs:
            biases = pairs.class_biases
            prior = PairPrior(
                np.array(pairs.verbs),
                np.array(pairs.nouns),
                np.array(pairs.log_weights),
                (np.array(biases[0]), np.array(biases[1])) if biases else None,
            )
        return Combiner(
            {
                task: [member.weight for member in members]
                for task, members in members_by_task.items()
            },
            {
                task: [member.temperature for member in members]
                for task, members in members_by_task.items()
            },
            prior,
        )


def create_bundle_spec(
    config: Config, prior: PriorChoice = None, runs: Mapping[str, float] = {}
) -> BundleSpec:
    """Return the spec of the ensemble that `epic-ensemble` evaluates for `prior` and `runs`."""
    ensemble = Ensemble(config, runs=runs, for_prediction=True)
    prior_name = ensemble.resolve_prior(choose_prior(config, prior, ensemble.classes))
    weights = {
        task: list(member_weights.values()) for task, member_weights in ensemble.selection.items()
    }
    combiner = ensemble.create_combiner(weights, prior_name)
    members = []
    for task, names in ensemble.selection.items():
        for index, name in enumerate(names):
            members.append(member := _create_member(config, name, task, ensemble.records[name]))
            member.weight = combiner.weights[task][index]
            member.temperature = combiner.temperatures[task][index] if combiner.temperatures else 1
            member.scores_actions = ensemble.has_action_scores(name)
    pairs = (
        PairPriorSpec.model_validate(combiner.prior, from_attributes=True) if prior_name else None
    )
    return BundleSpec(parts=members, classes=ensemble.classes, prior=prior_name, pairs=pairs)


def _create_member(config: Config, run_name: str, task: Task, record: RunRecord) -> MemberSpec:
    """Return the spec of `run_name` for `task`, with the paths and batch sizes of `config`."""
    run = record.run
    model_path = get_run_directory(config.data.work, run_name).model_path
    if run.flow_method == "official":
        raise EpicError(
            f"The run {run_name!r} was trained on EPIC's official flow, which other videos do not "
            'have. Select other runs with --run, or train it with flow.method = "dis".'
        )
    current_run = config.runs.get(run_name) or config.get_default_run(task)
    views = current_run.views if run.decodes_clips else run.views
    member = MemberSpec(name=run_name, task=task, weight=1, views=views, model=str(model_path))
    member.micro_batch = current_run.micro_batch
    member.detector_batch = (current_run.detector or config.detections).batch_size
    member.clip_features = current_run.external_features
    keys = DETECTOR, DETECTOR_WEIGHTS, *(spec.model_key for spec in run.features.values())
    locations = {
        key: resolve_model_path(config, run_name, ref).location
        for key in keys
        if (ref := record.models.get(key))
    }
    return member.relocate(member.model, locations)
