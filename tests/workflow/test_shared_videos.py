"""Tests that no frames leak between training and held-out segments of one video."""

import numpy as np
import pytest

from epic_common.config import DetectionsConfig
from epic_common.sampling import ClipSampler
from epic_common.segments import Segment
from epic_common.video.sources import VideoSources
from epic_extract.job import extract_embeddings
from epic_manifests.dataset import load_dataset
from epic_train.job import train
from epic_train.plan import TrainingPlan
from helpers.labels import TIME_HEADER, write_file
from helpers.projects import Project
from helpers.stacks import write_preset
from helpers.videos import steady, texture, write_video


@pytest.fixture(scope="module")
def projects(tmp_path_factory):
    """Two projects whose video differs only in its held-out seconds, from 5 to 7."""
    projects = []
    for offset in (0, 100):
        directory = tmp_path_factory.mktemp("shared")
        spans = ["0,2,cut,leek", "2,4,wash,plum", "4,5,cut,plum", "8,10,wash,leek"]
        write_file(directory, "train.csv", "\nA,".join([f"{TIME_HEADER},verb,noun", *spans]))
        write_file(directory, "val.csv", f"{TIME_HEADER},verb,noun\nA,5,7,cut,leek")
        write_preset(directory)
        frames = [texture(64, 96, second + offset * (5 <= second < 7), 8) for second in range(10)]
        write_video(
            directory / "videos/A.mp4",
            steady(1, 10),
            lambda time, frames=frames: frames[int(time)],
            options={"qp": "0", "g": "1"},
        )
        project = Project(directory)
        project.edit("epic.toml", "timeline = true", "timeline = false")
        extract_embeddings(project.config()).raise_if_failed()
        projects.append(project)
    return projects


def test_held_out_frames_do_not_affect_training_context_features(projects):
    features = []
    for project in projects:
        config = project.config()
        run = config.get_default_run("action")
        plan = TrainingPlan.from_config(
            config, load_dataset(config.data), VideoSources.from_config(config.data), run
        )
        features.append(
            [plan.open_reader(split).branch_features["context"] for split in ("train", "val")]
        )
    np.testing.assert_array_equal(features[0][0], features[1][0])
    assert not np.allclose(features[0][1], features[1][1])


def test_training_segment_in_held_out_chunk_is_skipped_with_warning(projects, caplog):
    result = train(projects[0].config(), "action")
    assert "skip 1 training segment in the same chunk as a held-out segment: A_4.000" in caplog.text
    assert "share the same video: A." in str(result)


def test_object_window_is_clipped_to_visible_span():
    detections = DetectionsConfig()
    sampler = ClipSampler(2, 1, detections.window, detections.fps)
    segment = Segment("", "", "", 5, 7, 0, 0)
    assert sampler.sample_view(segment, 0.5, 20).window == range(6, 19)
    assert sampler.sample_view(segment._replace(visible_span=(4.5, 7.5)), 0.5, 20).window == range(
        9, 15
    )
