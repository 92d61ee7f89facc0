"""Projects stored in format version 2 or later must stay usable. See released/write.py."""

import json
import shutil

import numpy as np
import pytest

from helpers.projects import invoke
from helpers.released import (
    assert_prints_stored_json,
    build_predict_arguments,
    get_stdout,
    unpack_project,
)

# A new extraction's pixels depend on the FFmpeg build.
NEW_EXTRACTION_TOLERANCE = 0.03


@pytest.fixture(
    autouse=True,  # `request.getfixturevalue` cannot parametrise a test.
    params=[
        pytest.param("0.3.0", id="version-2"),
        pytest.param("format-3", id="version-3", marks=pytest.mark.slow),
        pytest.param("format-4", id="version-4", marks=pytest.mark.slow),
    ],
)
def archive_suffix(request):
    """The suffix of the archives' names in each format version."""
    return request.param


@pytest.fixture
def network(archive_suffix, tmp_path):
    project = unpack_project(f"network-{archive_suffix}.zip", tmp_path / "project")
    yield project
    shutil.rmtree(project.folder)  # Its models take 130 MB.


@pytest.fixture
def stack(archive_suffix, tmp_path):
    return unpack_project(f"stack-{archive_suffix}.zip", tmp_path / "project")


def get_modification_times(directory, pattern="*"):
    paths = [path for path in directory.rglob(pattern) if path.is_file()]
    assert paths
    return {path: path.stat().st_mtime_ns for path in paths}


def read_head_probabilities(path):
    """Return the probabilities of each head in the score file `path`."""
    with np.load(path) as scores:
        return {key: np.exp(scores[key]) for key in scores if key.endswith("_output")}


@pytest.mark.parametrize(("fixture_name", "options"), [("network", ["--reweight"]), ("stack", [])])
def test_run_reuses_stored_files_and_reproduces_deleted_scores(request, fixture_name, options):
    project = request.getfixturevalue(fixture_name)
    modification_times = get_modification_times(project.work)
    get_stdout(project.invoke("epic", "run"))
    assert modification_times.items() <= get_modification_times(project.work).items()
    stored_outputs = {
        path: read_head_probabilities(path) for path in project.work.glob("runs/*/scores/val.npz")
    }
    for path in stored_outputs:
        path.unlink()
    get_stdout(project.invoke("epic", "run"))
    for path, expected in stored_outputs.items():
        outputs = read_head_probabilities(path)
        for key, probabilities in expected.items():
            assert probabilities.std(axis=0).max() > 0.05  # Constant scores would hide a change.
            np.testing.assert_allclose(outputs[key], probabilities, atol=1e-4)
    result = project.invoke("epic-ensemble", *options, "--json")
    assert_prints_stored_json(result, project, "ensemble", tolerance=1e-3)


def test_network_bundle_reproduces_stored_predictions(network):
    shutil.rmtree(network.work)
    arguments = build_predict_arguments(network.folder, "segments")
    result = invoke("epic", *arguments, "--bundle", network.folder / "bundle")
    assert_prints_stored_json(result, network, "segments", NEW_EXTRACTION_TOLERANCE)


def test_stack_bundle_reproduces_stored_timeline(stack):
    for name in ("work", "video", "images"):
        shutil.rmtree(stack.folder / name)
    assert len(json.loads((stack.folder / "timeline.json").read_text())["segments"]) == 4
    video = stack.folder / "videos/V4.mp4"
    bundle = stack.folder / "bundle"
    result = invoke("epic", "predict", video, "--json", "--bundle", bundle)
    assert_prints_stored_json(result, stack, "timeline", NEW_EXTRACTION_TOLERANCE)


def test_crossval_reuses_stored_folds_and_reproduces_metrics(stack):
    modification_times = get_modification_times(stack.work / "crossval", "*.safetensors")
    assert len(modification_times) == 4
    get_stdout(stack.invoke("epic", "report", "--crossval"))
    result = stack.invoke("epic", "crossval", "--folds", 2, "--json")
    assert_prints_stored_json(result, stack, "crossval", tolerance=1e-3)
    assert get_modification_times(stack.work / "crossval", "*.safetensors") == modification_times


def test_predict_reuses_output_directory_and_preserves_edited_file(stack):
    output_directory = stack.folder / "seen"
    subtitles = (subtitles_path := output_directory / "vtt/V4.vtt").read_text()
    subtitles_path.unlink()
    stack.edit("seen/csv/V4.csv", "plum", "pear")
    video = stack.folder / "videos/V4.mp4"
    result = stack.invoke("epic", "predict", video, "--json", "--out", output_directory)
    assert_prints_stored_json(result, stack, "timeline", tolerance=0)
    assert subtitles_path.read_text() == subtitles
    assert "pear" in (output_directory / "csv/V4.csv").read_text()
