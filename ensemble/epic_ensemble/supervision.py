"""A submission's levels on the EPIC-KITCHENS Supervision Levels Scale, derived from its members."""

from epic_common.config import Config
from epic_common.errors import EpicError
from epic_common.stores.requirements import create_requirements
from epic_common.stores.runs import RunRecord
from epic_ensemble.ensemble import Ensemble

_PUBLIC_VIDEO_PRETRAINING = 2
_TEMPORAL_LABELS = 3
_SPATIAL_LABELS = 4
_TRAIN_SPLIT = 3
_TRAIN_AND_VAL_SPLITS = 4


def get_supervision_levels(config: Config, ensemble: Ensemble) -> dict[str, int]:
    """Return `sls_pt`, `sls_tl` and `sls_td`: the configured value or the members' maximum.

    A third-party score file records no levels, so it is assigned those of the paper's model.
    """
    records = ensemble.member_records
    settings = config.ensemble
    pretraining = settings.sls_pt
    if pretraining is None:
        levels = (
            level for record in records if record for level in _list_encoder_levels(config, record)
        )
        pretraining = max(levels, default=_PUBLIC_VIDEO_PRETRAINING)
    has_boxes = any(not record or record.run.detector for record in records)
    return {
        "sls_pt": pretraining,
        "sls_tl": _SPATIAL_LABELS if has_boxes else _TEMPORAL_LABELS,
        "sls_td": _TRAIN_AND_VAL_SPLITS if "val" in ensemble.training_splits else _TRAIN_SPLIT,
    } | settings.model_dump(include={"sls_tl", "sls_td"}, exclude_none=True)


def _list_encoder_levels(config: Config, record: RunRecord) -> list[int]:
    """Return the pretraining level of each encoder that the run in `record` uses."""
    work_directory = config.data.work
    stores = create_requirements(work_directory, record.run, record.models).embeddings.values()
    encoders = (
        [record.encoder]
        if record.encoder
        else [store.read_metadata(work_directory) for store in stores]
    )
    if not all(encoders):
        raise EpicError(
            "The members' embedding caches, which identify their encoders, are missing. "
            "Set ensemble.sls_pt to their pretraining level."
        )
    levels = []
    for encoder in filter(None, encoders):
        from epic_common.models.encoders import get_family

        levels.append(get_family(encoder.layout["model_type"]).PRETRAINING_LEVEL)
    return levels
