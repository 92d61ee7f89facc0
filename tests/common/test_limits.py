"""Input that exceeds a documented limit is rejected before it is read."""

import numpy as np
import pytest

from epic_common import files
from epic_common.errors import EpicError
from epic_common.stores import npz
from epic_common.video import read_frames
from epic_ensemble.job import evaluate
from epic_manifests.dataset import load_dataset
from helpers.videos import write_video


def test_load_dataset_rejects_oversized_table(project):
    with (project.folder / "val.csv").open("r+") as file:
        file.truncate(files.MAX_TEXT_BYTES + 1)
    with pytest.raises(EpicError, match=r"val\.csv: the file exceeds the limit of 256 MiB"):
        load_dataset(project.config().data)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("A,0,1,0\n" * 2_000_001, "limit of 2,000,000 rows"),
        ("A,0,1,999999999", "1,000,000,000 classes exceed the limit of 10,000"),
        ("A,0,1727000000,0", "line 2: .*exceeds the limit of 100 hours"),
    ],
    ids=["rows", "classes", "time"],
)
def test_load_dataset_enforces_row_class_and_time_limits(project, table, message):
    (project.folder / "big.csv").write_text(
        f"video_id,start_timestamp,stop_timestamp,verb_class\n{table}"
    )
    with pytest.raises(EpicError, match=message):
        load_dataset(project.config(data={"splits": {"train": "big.csv"}}).data)


def test_read_frames_rejects_oversized_frame(tmp_path):
    path = write_video(tmp_path / "v.mp4", [0], lambda _: np.zeros((16, 8208, 3), np.uint8))
    with pytest.raises(EpicError, match="limit of 8192 pixels"):
        read_frames(path, [0])


def test_evaluate_rejects_oversized_score_file(data, monkeypatch):
    with (data.folder / "big.pkl").open("wb") as file:
        file.truncate(npz.MAX_ARRAY_BYTES + 1)
    with pytest.raises(EpicError, match="exceeds the size limit of 8 GiB"):
        evaluate(data.config(), scores=[data.folder / "big.pkl"])
    monkeypatch.setattr(npz, "MAX_ARRAY_BYTES", 10_000)
    with pytest.raises(EpicError, match="verb_output exceeds the limit"):
        evaluate(data.config(), scores=data.save_scores(**data.generate_logits(1)))
