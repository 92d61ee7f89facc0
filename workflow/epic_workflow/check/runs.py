"""Checks of the runs and the ensemble that require only the annotations and the config."""

from epic_common.config import Config, RunConfig
from epic_common.errors import ErrorCollector
from epic_common.stores.runs import read_finished_runs
from epic_common.video.sources import VideoSources
from epic_ensemble.ensemble import create_counterpart_error, is_validation_counterpart
from epic_ensemble.fitted import check_video_count
from epic_ensemble.selection import get_common_anticipation, list_run_names
from epic_ensemble.submission import get_challenge_name
from epic_manifests.dataset import Dataset
from epic_manifests.leaks import check_data_leakage, get_content_ids
from epic_train.plan import check_labels
from epic_workflow.choices import choose_prior, select_planned_members


def check_runs(
    config: Config, dataset: Dataset, errors: ErrorCollector, is_dataset_valid: bool = True
) -> None:
    """Append errors in the runs' labels, splits and ensemble settings to `errors`.

    Unless `is_dataset_valid`, the checks of the labels and of the fitted prior are skipped, as
    missing rows would make them fail.
    """
    runs = config.get_runs()
    for run in runs.values() if is_dataset_valid else ():
        with errors.collect_errors():
            check_labels(dataset, run)
    content_ids = get_content_ids(
        config.data.work, VideoSources.from_config(config.data), dataset.group_by_video()
    )
    for splits in dict.fromkeys(run.splits for run in runs.values()):
        training_keys = {segment.key for name in splits for segment in dataset.splits.get(name, [])}
        for name in (name for name in dataset.splits if name not in splits):
            with errors.collect_errors(f"{name}: "):
                check_data_leakage(dataset.get_split(name), training_keys, (), "A run", content_ids)
    with errors.collect_errors():
        members = select_planned_members(config)
        if member_runs := {name: runs[name] for name in list_run_names(members) if name in runs}:
            anticipation = get_common_anticipation(member_runs)
            if config.ensemble.submission:
                get_challenge_name(anticipation)
        if is_dataset_valid and choose_prior(config, None, members) == "fitted":
            _check_fitted_prior(config, dataset, member_runs)


def _check_fitted_prior(
    config: Config, dataset: Dataset, member_runs: dict[str, RunConfig]
) -> None:
    """Raise `EpicError` if the "fitted" prior cannot be fitted on `val` for `member_runs`."""
    check_video_count(dataset.get_split("val"))
    records = read_finished_runs(config.data.work).values()
    for name, run in member_runs.items():
        # A stored run identifies its model files by digest, so its fingerprint is not comparable
        # here. The ensemble makes the exact check.
        stored_matches = (
            record.run.task == run.task and "val" not in record.run.splits for record in records
        )
        if not any(
            is_validation_counterpart(other_run.get_fingerprint(), run.get_fingerprint())
            for other_run in config.get_runs().values()
        ) and not any(stored_matches):
            raise create_counterpart_error(name)
