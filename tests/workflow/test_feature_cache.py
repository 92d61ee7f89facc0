"""Tests that a video's content is encoded once, by whichever command reads it first."""

import errno
import json
import shutil

import h5py
import pytest

from epic_common.stores import reuse
from epic_extract.encoders.embedder import Embedder
from epic_extract.job import extract_detections
from epic_extract.producers.batching import Batcher
from epic_workflow.pipeline import run_stages
from epic_workflow.predict import Predictor
from helpers.projects import assert_same_arrays, read_h5

pytestmark = pytest.mark.usefixtures("brief_timeline_training")


@pytest.fixture(scope="module")
def trained_master(stacked_master, tmp_path_factory, brief_timeline_training):
    project = stacked_master.copy(tmp_path_factory.mktemp("cache") / "project")
    run_stages(project.config())
    return project


@pytest.fixture
def trained(trained_master, tmp_path):
    """The trained preset, with one video that no split lists: `videos/new.mp4`."""
    project = trained_master.copy(tmp_path / "project")
    project.write_scene("new", 10, seconds=5)
    return project


@pytest.fixture
def encoded_batches(monkeypatch):
    """A list to which the size of each batch that an encoder computes is appended."""
    batch_sizes = []
    compute_features = Embedder.compute_features

    def record_batch(self, clips):
        batch_sizes.append(len(clips))
        return compute_features(self, clips)

    monkeypatch.setattr(Embedder, "compute_features", record_batch)
    return batch_sizes


def list_files(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*") if path.is_file()}


def test_correction_loop_encodes_a_video_once(trained, encoded_batches, tmp_path):
    video = trained.folder / "videos/new.mp4"
    timeline = Predictor(trained.config()).predict(video)
    assert encoded_batches
    encoded_batches.clear()
    rendered_timeline = Predictor(trained.config()).predict(video, render=tmp_path / "out.mp4")
    assert rendered_timeline == timeline
    trained.append("train.csv", "n0,new,0.1,0.4,cut,leek,P1\nn1,new,2.2,4.9,wash,plum,P1\n")
    assert run_stages(trained.config(), overwrite=True).runs["action"].trained
    assert not list_files(trained.work / "prediction_cache")
    trained.edit("train.csv", "0.1,0.4", "1.3,1.7")
    assert trained.invoke("epic", "crossval", "--folds", 2).exit_code == 0
    copied_video = shutil.copy(video, tmp_path / "another name.mp4")
    Predictor(trained.config()).predict(copied_video, [(4.1, 4.2)])
    assert not encoded_batches


def test_adopted_features_equal_extracted_features(trained, tmp_path):
    trained.append("train.csv", "n0,new,0.1,0.4,cut,leek,P1\n")
    reference = trained.copy(tmp_path / "reference")
    Predictor(trained.config()).predict(trained.folder / "videos/new.mp4", [(4.1, 4.2)])
    for project in (trained, reference):
        run_stages(project.config(), overwrite=True)
    paths = sorted(reference.work.rglob("new.h5"))
    assert len(paths) == 3
    for path in paths:
        adopted_path = trained.work / path.relative_to(reference.work)
        assert_same_arrays(read_h5(adopted_path), read_h5(path))


def test_renamed_video_is_not_encoded_again(trained, encoded_batches):
    (trained.folder / "videos/P0_0.mp4").rename(trained.folder / "videos/renamed.mp4")
    trained.edit("train.csv", ",P0_0,", ",renamed,")
    run_stages(trained.config(), overwrite=True)
    assert not encoded_batches


def test_other_content_under_a_cached_name_is_encoded(trained, tmp_path):
    predictor = Predictor(trained.config())
    video = shutil.copy(trained.folder / "videos/new.mp4", tmp_path / "P0_0.mp4")
    assert predictor.predict(video) == Predictor(trained.config(), cache=False).predict(video)


@pytest.mark.parametrize("defect", ["truncated", "other revision"])
def test_invalid_cached_file_is_a_cache_miss(trained, encoded_batches, defect):
    def set_revision(path, revision):
        with h5py.File(path, "r+") as file:
            record = json.loads(file.attrs["epic"])
            record["encoder"]["revision"] = revision
            file.attrs["epic"] = json.dumps(record)

    video = trained.folder / "videos/new.mp4"
    timeline = Predictor(trained.config()).predict(video)
    for path in trained.work.glob("prediction_cache/embeddings/*/*.h5"):
        if defect == "truncated":
            path.write_bytes(path.read_bytes()[:100])
        else:
            set_revision(path, "newer")
    for path in trained.work.glob("embeddings/*/*.h5") if defect == "other revision" else ():
        set_revision(path, "older")
    clip_count = sum(encoded_batches)
    assert Predictor(trained.config()).predict(video) == timeline
    assert sum(encoded_batches) == 2 * clip_count


def test_read_only_project_predicts(trained, monkeypatch):
    """The superuser can write to any directory, so the failure is simulated."""
    copy_file = reuse._copy_file

    def copy_outside_project(source_path, target_path):
        if target_path.is_relative_to(trained.folder):
            raise OSError(errno.EROFS, "Read-only file system")
        copy_file(source_path, target_path)

    monkeypatch.setattr(reuse, "_copy_file", copy_outside_project)
    files = list_files(trained.folder)
    result = trained.invoke("epic", "predict", trained.folder / "videos/new.mp4", "--json")
    assert json.loads(result.stdout)["segments"]
    assert "not cached" in result.stderr
    assert list_files(trained.folder) == files


def test_bundle_caches_only_in_a_given_directory(trained, encoded_batches, tmp_path):
    Predictor(trained.config()).export(bundle := tmp_path / "bundle")
    files = list_files(tmp_path)
    command = "epic", "predict", trained.folder / "videos/new.mp4", "--json"
    expected = trained.invoke(*command, "--no-cache").stdout
    assert trained.invoke(*command, "--bundle", bundle).stdout == expected
    assert list_files(tmp_path) == files
    cache_options = "--bundle", bundle, "--cache", tmp_path / "cache"
    trained.invoke(*command, *cache_options)
    encoded_batches.clear()
    assert trained.invoke(*command, *cache_options).stdout == expected
    assert not encoded_batches


@pytest.mark.slow
def test_predicted_detections_join_a_split(extracted, monkeypatch):
    run_stages(extracted.config(train={"epochs": 1}))
    video = extracted.write_scene("D", 5)
    Predictor(extracted.config(train={"epochs": 1})).predict(video)
    monkeypatch.delattr(Batcher, "add_frame")
    extracted.append("train.csv", "D0,D,0.5,1.5,cut,door\n")
    summary = extract_detections(extracted.config())
    assert (summary.finished, summary.frames) == (["D"], 0)


@pytest.mark.parametrize(
    "get_environment",
    [
        lambda index: {"RANK": index, "WORLD_SIZE": 2},
        lambda index: {
            f"SLURM_ARRAY_TASK_{name}": value
            for name, value in {"ID": index, "MIN": 0, "MAX": 1, "COUNT": 2}.items()
        },
    ],
)
def test_shards_predict_each_video_once(trained, get_environment, tmp_path, monkeypatch):
    stems_by_shard = []
    for index in range(2):
        for name, value in get_environment(index).items():
            monkeypatch.setenv(name, str(value))
        output_directory = tmp_path / f"out{index}"
        trained.invoke("epic", "predict", trained.folder / "videos", "--out", output_directory)
        stems_by_shard.append([path.stem for path in output_directory.glob("csv/*")])
    expected = [path.stem for path in trained.folder.glob("videos/*")]
    assert sorted(stems_by_shard[0] + stems_by_shard[1]) == sorted(expected)
    assert min(map(len, stems_by_shard)) >= 4
    # A file that is named on the command line is predicted by every task.
    videos = [trained.folder / f"videos/P0_{index}.mp4" for index in range(2)]
    result = trained.invoke("epic", "predict", *videos, "--out", tmp_path / "files")
    assert "2 timelines" in result.stdout


@pytest.mark.slow
def test_ranks_of_torchrun_score_their_own_videos_with_a_network(extracted):
    run_stages(extracted.config())
    extracted.run_torchrun("epic", "predict", "videos", "--out", "ranks")
    for video_id in "ABC":
        timeline = json.loads((extracted.folder / f"ranks/json/{video_id}.json").read_text())
        expected = Predictor(extracted.config()).predict(
            extracted.folder / f"videos/{video_id}.mp4"
        )
        assert [
            segment["actions"][0]["score"] for segment in timeline["segments"]
        ] == pytest.approx([segment.actions[0].score for segment in expected.segments], abs=1e-3)
