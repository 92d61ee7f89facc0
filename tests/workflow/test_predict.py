"""Tests of `epic predict` and `epic export` with network runs."""

import csv
import io
import itertools
import json
import os
import shutil

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ImageColor

from epic_common.drawing import annotate_frame, get_class_colour
from epic_common.errors import EpicError
from epic_common.sampling import sample_frame_times
from epic_common.segments import Segment
from epic_common.stores.clips import list_required_frames, list_stored_frames
from epic_common.stores.detections import read_boxes
from epic_common.stores.store import VideoCollection
from epic_common.video.reader import VideoReader, read_frames
from epic_ensemble.actions import create_count_prior
from epic_ensemble.combiner import Combiner
from epic_ensemble.fusion import apply_temperature
from epic_ensemble.job import evaluate
from epic_workflow.pipeline import run_stages
from epic_workflow.predict import Predictor
from epic_workflow.predict.scorer import merge_windows
from epic_workflow.predict.timeline import list_windows
from helpers.projects import Project, invoke, make_project, read_run_scores
from helpers.videos import steady, texture, write_video

pytestmark = pytest.mark.usefixtures("narrow_resnet18")

RUNS_CONFIG = """
[runs.verb]
task = "verb"
[runs.flow]
task = "verb"
modality = "flow"
fusion = "none"
[runs.noun]
task = "noun"
detections = { features = "head", window = 2 }
[ensemble]
verb = { verb = 1, flow = 3 }
"""
LATE_SPAN = (15.7, 17.1)


@pytest.fixture(scope="module")
def master(tmp_path_factory):
    """A project with three runs, and a late validation segment across two clip store blocks."""
    project = make_project(tmp_path_factory.mktemp("predict"))
    project.write_scene("long", 4, seconds=26)
    project.append("val.csv", f"late,long,{LATE_SPAN[0]},{LATE_SPAN[1]},cut,=1+1\n")
    project.edit("train.csv", "onion", "=1+1")
    project.edit("val.csv", "onion", "=1+1")
    for section in ("[detections]\n", "[train]\n"):  # In bf16, rounding depends on the batch.
        project.edit("epic.toml", section, f'{section}precision = "fp32"\n')
    project.append("epic.toml", RUNS_CONFIG)
    run_stages(project.config())
    return project


def run_predict(project, video_path, *arguments):
    """Run `epic predict` on the project's `video_path`, and return its standard output."""
    result = project.invoke(
        "epic", "predict", project.folder / "videos" / video_path, "--no-cache", *arguments
    )
    assert result.exit_code == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("prior", ["none", "frequency", "fitted"])
def test_predicted_scores_of_validation_segment_match_pipeline(master, prior):
    prediction = json.loads(
        run_predict(master, "long.mp4", "--at", "15.7-0:17.1", "--json", "--prior", prior)
    )
    (segment,) = prediction["segments"]
    verb, flow, noun = (read_run_scores(master, name)["late"] for name in ("verb", "flow", "noun"))
    assert abs(verb[0] - read_run_scores(master, "verb")["A2"][0]) > 1e-4
    result = evaluate(master.config(), prior=None if prior == "none" else prior)
    weights = [0.25, 0.75]
    if fit := result.fit:
        temperatures = [*fit.temperatures["verb"], *fit.temperatures["noun"]]
        verb, flow, noun = (
            scores ** (1 / temperature) / (scores ** (1 / temperature)).sum()
            for scores, temperature in zip((verb, flow, noun), temperatures, strict=True)
        )
        weights = fit.weights["verb"]
    verbs = dict(zip(["cut", "open"], weights[0] * verb + weights[1] * flow, strict=True))
    assert segment["verbs"] == pytest.approx(verbs, abs=1e-6)
    assert segment["nouns"] == pytest.approx(
        dict(zip(["=1+1", "door"], noun, strict=True)), abs=1e-6
    )
    assert (segment["start"], segment["stop"]) == LATE_SPAN
    if not fit:  # With a fit, the table contains the cross-validated scores.
        *_, row = csv.DictReader(result.predictions.read_text().splitlines())
        top_action = segment["actions"][0]
        assert (top_action["verb"], top_action["noun"]) == (
            row["action_verb"],
            row["action_noun"].lstrip("'"),
        )
        assert top_action["score"] == pytest.approx(float(row["action_score"]), abs=1e-5)


def test_partial_clip_store_has_only_blocks_of_segments():
    segment = Segment("", "v", "", 3000.5, 3002, None, None)
    frames = list_stored_frames(
        VideoCollection(None, None, {"v": [segment]}, is_complete=False), "v", 3600
    )
    assert list(frames) == [0, *range(90_000, 90_064)]


@given(st.integers(0, 900), st.floats(-1e-4, 1e-4), st.floats(0, 3), st.integers(1, 64))
def test_required_frames_include_every_sampled_frame(
    start_index, offset, duration_seconds, frame_count
):
    span = (start := max(start_index / 30 + offset, 0)), start + duration_seconds
    tolerance = 1 / 15360 / 2 + 1e-6  # The reader's tolerance for the store's time base.
    sampled_indices = np.floor(
        (sample_frame_times(span, frame_count) + np.array([[1e-6], [tolerance]])) * 30
    )
    assert set(sampled_indices.flat) <= set(list_required_frames([span], 3600))


def test_span_at_block_start_does_not_require_previous_block():
    assert list(list_required_frames([(8.0, 10.0)], 3600)) == [0, *range(240, 304)]


def test_csv_output_preserves_time_order_and_escapes_formulas(master):
    times = ["--at", "3-3.5", "--at", "1", "--at", "3-3.5"]
    rows = list(
        csv.DictReader(io.StringIO(run_predict(master, "B.mp4", *times, "--csv", "--top", 3)))
    )
    assert [(row["start"], row["stop"]) for row in rows[::3]] == [
        ("3.0", "3.5"),
        ("0.8", "1.2"),
        ("3.0", "3.5"),
    ]
    assert {row["noun"] for row in rows} == {"door", "'=1+1"}
    assert rows[:3] == rows[6:]


def test_timeline_covers_video_and_is_rendered(master, tmp_path):
    output_path = tmp_path / "out.mp4"
    segments = json.loads(run_predict(master, "C.mp4", "--json", "--render", output_path))[
        "segments"
    ]
    assert [segment["start"] for segment in segments] + [4] == [0] + [
        segment["stop"] for segment in segments
    ]
    with VideoReader(output_path) as reader:
        assert reader.duration == pytest.approx(4)
    (rendered_frame,) = read_frames(output_path, [2])
    (source_frame,) = read_frames(master.folder / "videos/C.mp4", [2])
    rendered_frame, bar = rendered_frame[:360], rendered_frame[370].astype(int)
    assert rendered_frame.shape == (360, 240, 3)
    assert (
        rendered_frame[-3:, :3].max() < 30 < rendered_frame[-18:, :60].max() - 150
    )  # The timestamp, white on black.
    assert rendered_frame[:3, :3].max() < 30 < rendered_frame[:30, :60].max() - 150  # The action.
    assert abs(bar.min(axis=1).argmax() - 120) <= 2  # The white cursor.
    first_colour = ImageColor.getrgb(
        get_class_colour("{verb} {noun}".format(**segments[0]["actions"][0]))
    )
    assert np.abs(bar[8] - first_colour).max() < 20
    assert (
        np.abs(np.median(rendered_frame, axis=(0, 1)) - np.median(source_frame, axis=(0, 1))).max()
        < 12
    )
    for target, message in [
        (output_path, "--overwrite"),
        (master.folder / "videos/C.mp4", "is the input video"),
    ]:
        result = master.invoke(
            "epic", "predict", master.folder / "videos/C.mp4", "--render", target
        )
        assert message in result.stderr


def test_no_boxes_option_omits_boxes_from_rendering(master, tmp_path):
    video = master.folder / "videos/C.mp4"
    changed_pixels = {}
    source_frame = np.asarray(annotate_frame(read_frames(video, [1.1])[0], 360)).astype(int)
    for option in ("--boxes", "--no-boxes"):
        run_predict(
            master,
            "C.mp4",
            "--at=1.1-1.2",
            option,
            "--render",
            output_path := tmp_path / f"a{option}.mp4",
        )
        differences = np.abs(read_frames(output_path, [0])[0][:360] - source_frame)[50:330]
        changed_pixels[option] = (differences.max(axis=2) > 60).sum()
    assert changed_pixels["--no-boxes"] == 0 < changed_pixels["--boxes"]


@given(st.integers(0, 999), st.floats(0.1, 30), st.floats(0.2, 3), st.booleans())
def test_merged_windows_have_top_action_of_nearest_window(seed, duration, stride, has_prior):
    rng = np.random.default_rng(seed)
    windows = list_windows(duration, 2, stride)
    assert (windows[0][0], windows[-1][1]) == (0, pytest.approx(duration))
    assert np.diff([start for start, _ in windows]).max(initial=0) <= stride + 1e-5
    pairs = {(0, 0): 2, (0, 1): 1, (1, 1): 1}
    combiner = Combiner(
        {"verb": [1], "noun": [1]},
        prior=create_count_prior(pairs, "frequency") if has_prior else None,
    )
    scores = {
        task: [apply_temperature(rng.normal(size=(len(windows), 2)), 1)]
        for task in ("verb", "noun")
    }
    predictions = combiner.combine_scores(scores, 2)
    spans, pool_scores = merge_windows(windows, predictions)
    merged_predictions = combiner.rank_actions(
        {task: pool_scores(values) for task, values in predictions.fused.items()}, 2
    )
    window_actions, merged_actions = (
        list(zip(result.actions.verbs[:, 0], result.actions.nouns[:, 0], strict=True))
        for result in (predictions, merged_predictions)
    )
    assert all(action != next_action for action, next_action in itertools.pairwise(merged_actions))
    for time in rng.uniform(0, duration, 20):
        (index,) = [index for index, (start, stop) in enumerate(spans) if start <= time < stop]
        assert (
            merged_actions[index]
            == window_actions[np.abs(np.mean(windows, axis=1) - time).argmin()]
        )


@pytest.mark.parametrize(
    ("video", "arguments", "message"),
    [
        ("A.mp4", ["--at", "3-14"], "A.mp4: the video lasts 4.00 s"),
        ("A.mp4", ["--at", "3-2"], "0 <= start < stop"),
        ("A.mp4", ["--at", "soon"], "'soon' is not a time"),
        ("A.mp4", ["--stride", "0"], "above 0"),
        ("A.mp4", ["--stride", "1e-9"], "exceed the limit"),
        ("A.mp4", ["--json", "--csv"], "mutually exclusive"),
        ("missing.mp4", [], "missing.mp4: no such file"),
        (".", ["--at", "1"], "require a single video"),
        ("A.mp4", ["--clock", "wall"], "first-frame"),
        ("../train.csv", [], "is not a video"),
    ],
)
def test_invalid_command_line_reports_cause(master, video, arguments, message):
    result = master.invoke("epic", "predict", master.folder / "videos" / video, *arguments)
    assert result.exit_code
    assert message in result.stderr


def test_arguments_are_coerced_to_their_types(master):
    video = master.folder / "videos/A.mp4"
    reference_predictor = Predictor(master.config(), runs={"verb": 1, "noun": 1})
    coercing_predictor = Predictor(
        master.config(), runs=["verb", "noun"], hardware={"device": "cpu"}
    )
    expected_window, expected_segment = (
        reference_predictor.predict(video, [time], top=2) for time in (1, (1, 2))
    )
    for times, top in [(1, "2"), (np.float32(1), 2.0), (np.array([1]), np.int64(2))]:
        assert coercing_predictor.predict(video, times, top=top, clock="player") == expected_window
    for times in (np.array([[1, 2]]), "1-2", zip([1], ["0:02"], strict=True)):
        assert coercing_predictor.predict(str(video), times, top=2) == expected_segment


INVALID_ARGUMENTS = {
    "source": [None, 3, ["epic.toml"]],
    "prior": ["uniform", True, ["none"]],
    "runs": [3, {"verb": 0}, {"verb": "much"}, {"verb": float("inf")}],
    "hardware": ["cpu", {"device": "abacus"}],
    "video": [None, 3, np.zeros((2, 8, 8, 3))],
    "top": ["many", 2.5, 0, None, [1]],
    "window": ["long", -1, float("nan"), float("inf"), np.ones(2)],
    "stride": [[1], 0],
    "render": [True, 3],
    "font": [3],
    "overwrite": ["perhaps"],
    "clock": ["wall", 1],
    "times": [[None], {1: 2}, [(1, 2, 3)], [[]], [(1, (2, 3))], True, b"1", [1j], object()],
}


@pytest.mark.parametrize(
    ("argument_name", "value"),
    [
        (argument_name, value)
        for argument_name, values in INVALID_ARGUMENTS.items()
        for value in values
    ],
)
def test_invalid_argument_error_names_argument(master, argument_name, value):
    init_arguments = {"source": master.config()}
    predict_arguments = {"video": master.folder / "videos/A.mp4"}
    (
        init_arguments
        if argument_name in ("source", "prior", "runs", "hardware")
        else predict_arguments
    )[argument_name] = value
    with pytest.raises(
        EpicError,
        match="is not a time" if argument_name == "times" else f"^{argument_name} must be",
    ):
        Predictor(**init_arguments).predict(**predict_arguments)


def test_export_rejects_file_like_directory_name(master, tmp_path):
    (tmp_path / "notes").touch()
    for name in ("m.onnx", "m.PT", "m.tar.gz", "notes"):
        assert "A bundle is a directory" in master.invoke("epic", "export", tmp_path / name).stderr
    assert master.invoke("epic", "export", tmp_path / "bundle-1.2", "--run", "flow").exit_code == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bundle-1.2", "notes"]


def test_predictor_uses_recorded_settings_and_rejects_changed_detector(master, tmp_path):
    project = master.copy(tmp_path / "copy")
    video = master.folder / "videos/A.mp4"
    expected = Predictor(master.config()).predict(video, [(1, 2)]).segments
    project.append(
        "train.csv", "".join(f"x{index},A,2.{index},3,peel,door\n" for index in range(5))
    )
    assert Predictor(project.config()).predict(video, ["1-0:02"]).segments == expected
    with pytest.raises(EpicError, match="as a list"):
        Predictor(project.config()).predict(video, (1, 2))
    for name in ("train.csv", "val.csv"):
        (project.folder / name).unlink()
    edited_config = project.config(
        train={"frames": 8, "crop": 64}, detections={"size": 99, "top_k": 1}
    )
    assert Predictor(edited_config).predict(video, [(1, 2)]).segments == expected
    project.append("tiny.py", "model['neck']['num_outs'] = 5\n")
    with pytest.raises(EpicError, match=r"trained with tiny@.*no file in the config"):
        Predictor(edited_config, "none")


@pytest.fixture(scope="module")
def bundle(master, tmp_path_factory):
    """A bundle with the fitted prior, whose source project is deleted."""
    directory = tmp_path_factory.mktemp("exported") / "bundle"
    project = master.copy(directory.with_name("source"))
    assert project.invoke("epic", "export", directory, "--prior", "fitted").exit_code == 0
    shutil.rmtree(project.folder)
    return directory


@pytest.mark.slow
def test_moved_bundle_predicts_offline_and_has_no_private_data(master, bundle, tmp_path):
    shutil.copytree(bundle, tmp_path / "moved")
    shutil.copy(master.folder / "videos/B.mp4", tmp_path / "my clip.MOV")
    offline_env = {"HF_HUB_OFFLINE": "1", "HF_HOME": "none", "TORCH_HOME": "none"}
    process = Project(tmp_path).start(
        "epic",
        "predict",
        "my clip.MOV",
        "--bundle",
        "moved",
        "--json",
        env=os.environ | offline_env,
    )
    stdout, stderr = process.communicate()
    assert process.returncode == 0, stderr
    expected = json.loads(run_predict(master, "B.mp4", "--json", "--prior", "fitted"))
    assert json.loads(stdout)["segments"] == expected["segments"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["moved", "my clip.MOV"]
    files = [path for path in bundle.rglob("*") if path.is_file()]
    assert {path.suffix for path in files} == {".json", ".md", ".safetensors"}
    for private_text in (b"A@0.400", str(bundle.parents[1]).encode()):
        assert not any(private_text in path.read_bytes()[:100_000] for path in files)


@pytest.mark.parametrize(
    ("file_name", "old_text", "new_text", "message"),
    [
        ("bundle.json", "detector.json", "detector.py", "must contain no code"),
        ("bundle.json", "detector.json", "detector.py/", "must contain no code"),
        (
            "detectors/0/detector.json",
            "DeltaXYWHBBoxCoder",
            "CameraMotionCompensation",
            "not an allowed component type",
        ),
        ("bundle.json", "models/flow", "../models/flow", "no path outside"),
        ("detectors/0/detector.json", '"FPN"', '"pathlib.Path"', "not an allowed component"),
    ],
)
def test_bundle_with_code_or_outside_path_is_rejected(
    master, bundle, tmp_path, file_name, old_text, new_text, message
):
    Project(shutil.copytree(bundle, tmp_path / "b")).edit(file_name, old_text, new_text)
    # An edit to a bundle can also remove its digests.
    record_path = tmp_path / "b/bundle.json"
    record_path.write_text(json.dumps(json.loads(record_path.read_text()) | {"files": {}}))
    (tmp_path / "b/detectors/0/detector.py").write_text(f"open('{tmp_path}/ran', 'w')")
    result = invoke("epic", "predict", master.folder / "videos/A.mp4", "--bundle", tmp_path / "b")
    assert message in result.stderr
    assert not (tmp_path / "ran").exists()


def test_export_replaces_only_a_bundle_and_only_with_overwrite(master, bundle, tmp_path):
    target = shutil.copytree(bundle, tmp_path / "b")
    assert "--overwrite" in master.invoke("epic", "export", target).stderr
    assert master.invoke("epic", "export", target, "--overwrite", "--run", "flow").exit_code == 0
    assert [path.name for path in target.glob("*/*")] == ["flow.safetensors"]
    (action, _) = Predictor(target).predict(master.folder / "videos/A.mp4", [1]).segments[0].actions
    assert (action.verb in ("cut", "open"), action.noun) == (True, None)
    (target / "models/notes.txt").touch()
    assert "contains other files" in master.invoke("epic", "export", target, "--overwrite").stderr


def test_single_frame_video_has_one_segment(master, tmp_path):
    path = write_video(tmp_path / "v.mp4", steady(30, 1 / 30), lambda _: texture(64, 96))
    (segment,) = Predictor(master.config()).predict(path).segments
    assert segment.start == 0 < segment.stop < 0.05
    assert sum(action.score for action in segment.actions) == pytest.approx(1, abs=1e-3)


def test_sliding_windows_omit_black_frames_unless_everywhere(master, tmp_path):
    scene = texture(64, 96)
    video = write_video(
        tmp_path / "v.mp4",
        steady(20, 4),
        lambda time: np.roll(scene, round(20 * time), 1) * (not 1 <= time < 3),
    )
    for arguments, expected_seconds in [((), 2), (["--everywhere"], 4)]:
        segments = json.loads(run_predict(master, video, "--json", *arguments))["segments"]
        assert sum(segment["stop"] - segment["start"] for segment in segments) == pytest.approx(
            expected_seconds, abs=0.41
        )
        assert any(
            segment["start"] < 2.9 and segment["stop"] > 1.1 for segment in segments
        ) == bool(arguments)


def test_box_channel_fraction_counts_channels_where_box_is_maximum(extracted):
    with h5py.File(path := extracted.find_detection_cache("A"), "r+") as file:
        features = np.zeros(file["features"].shape[1:])
        features[0, :1], features[1, 1:4], features[2] = 1, 2, 9  # The third slot is empty.
        file["features"][0] = features
        file["count"][0] = 2
        file["scores"][0, :2] = [0.5, 0.25]
    fractions = [
        (box.score, box.channel_fraction)
        for box in read_boxes(path, 0, with_channel_fractions=True)
    ]
    assert fractions == [(0.25, 0.75), (0.5, 0.25)]
