import shutil

import numpy as np
import pytest

from epic_common.errors import EpicError
from epic_common.video.pixels import get_planes
from epic_common.video.reader import VideoReader
from epic_extract.job import extract_flow
from epic_train.data.samples import Sample
from epic_train.job import train
from helpers.epic_tree import write_flow
from helpers.projects import HEADER
from helpers.training import read_network_input
from helpers.videos import steady, texture, write_video

pytestmark = pytest.mark.usefixtures("narrow_resnet18")


def create_flow_config(project, video_id, start_time, stop_time, method="dis", **train_settings):
    """Return the config of a flow run whose only segment spans `start_time` to `stop_time`."""
    (project.folder / "one.csv").write_text(
        f"{HEADER},verb,noun\nx,{video_id},{start_time},{stop_time},cut,leek"
    )
    return project.config(
        data={"splits": {"train": "one.csv"}},
        flow={"method": method},
        train={"modality": "flow", "fusion": "none", **train_settings},
    )


def compute_mean_flow(config, flip=False):
    """Return the mean flow of each frame of the network's input, in pixels: (frames, 2)."""
    return read_network_input(config, [Sample(0, 0, 0.6, flip=flip)])[0].mean(dim=(2, 3)).T.numpy()


@pytest.mark.parametrize("frame_rate", [10, 25, 50, 60])
def test_computed_flow_unit_is_independent_of_frame_rate_and_size(project, frame_rate):
    # 60 px/s at a height of 128 px equals 6 px per 50 ms at a height of 256 px.
    scene = texture(128 * 5, 192 * 5, grain=40)

    def render_frame(time):
        return np.roll(scene, (round(-150 * time), round(300 * time)), axis=(0, 1))[::5, ::5]

    write_video(project.folder / "videos/A.mp4", steady(frame_rate, 1), render_frame)
    config = create_flow_config(project, "A", 0, 1, frames=30, clip_seconds=1)
    extract_flow(config).raise_if_failed()
    np.testing.assert_allclose(compute_mean_flow(config), [[6, -3]] * 30, atol=0.6)
    np.testing.assert_allclose(compute_mean_flow(config, flip=True), [[-6, -3]] * 30, atol=0.6)


@pytest.mark.parametrize(
    ("relative_path", "frame_rate", "span_seconds", "max_displacement"),
    [("flow/train/P01/P01_01.tar", 30, 0.05, 25), ("P01/flow_frames/P01_101", 50, 0.02, 8)],
)
def test_official_flow_is_converted_to_store_time_base_and_unit(
    project, relative_path, frame_rate, span_seconds, max_displacement
):
    def get_displacement(time):  # 200 px/s rightwards and 60 px/s upwards, starting at 1 s
        return np.array([200, -60]) * span_seconds * (time >= 1)

    video_id = write_flow(
        project.folder / "videos" / relative_path,
        get_displacement,
        frame_rate,
        2,
        max_displacement,
        (256, 272),
    ).stem
    config = create_flow_config(project, video_id, 0.9, 1.1, "official", frames=6)
    extract_flow(config).raise_if_failed()
    np.testing.assert_allclose(compute_mean_flow(config), [[0, 0]] * 3 + [[10, -3]] * 3, atol=0.35)


def test_computed_flow_correlates_with_official_tv_l1(shared, project):
    shutil.copy(shared / "samples/open_drawer_rgb.mp4", project.folder / "videos/A.mp4")
    extract_flow(create_flow_config(project, "A", 0, 1)).raise_if_failed()
    times = np.arange(36) / 30

    def read_luma(path):
        with VideoReader(path) as reader:
            return np.stack(
                [get_planes(frame)[0] for frame in reader.read_frames_at(times)]
            ).astype(float)

    computed_flow = (read_luma(project.work / "flow/dis/A.mp4") - 128) * 25 / 127
    official_flow = ((read_luma(shared / "samples/open_drawer_flow.mp4") - 16) / 219 * 2 - 1) * 25
    for computed_component, official_component in zip(
        np.split(computed_flow, 2, axis=2), np.split(official_flow, 2, axis=2), strict=True
    ):
        assert np.corrcoef(computed_component.ravel(), official_component.ravel())[0, 1] > 0.65
        assert 0.7 < computed_component.std() / official_component.std() < 1.2


@pytest.mark.slow
def test_flow_is_recomputed_only_for_changed_video(extracted):
    config = extracted.config(train={"modality": "flow", "epochs": 1})
    with pytest.raises(EpicError, match="Run `epic-extract flow`"):
        train(config, "verb")
    assert sorted(extract_flow(config).finished) == ["A", "B", "C"]
    assert train(config, "verb").accuracy["val"]["top5"] == 100
    extracted.write_scene("B", seed=7)
    assert extract_flow(config).finished == ["B"]
    with pytest.raises(EpicError, match=r"B: the video changed\. Run `epic-extract detections`"):
        train(config, "verb", "again")
