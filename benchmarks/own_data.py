"""Benchmarks of the `own-data` and `fast` presets, beside the baseline release and scripts.

The recipes differ, so the outputs are compared by their accuracy on the labels.
"""

import csv
import functools
import json
import shutil

import numpy as np

from benchmarks import videos
from benchmarks.baseline import BASELINE, BASELINE_RECIPE, Installation, get_source_directory
from benchmarks.harness import Job, has_reduced_precision
from epic_common.config_file import load_config

_RECORDING_REPEAT_COUNT = 3
_SEGMENT_COUNT = 4
_SAMPLES_PER_LABEL = 20
_SMALL_FRAME_SIZE = 854, 480
_EQUAL_MARGIN = 2
"""The points of action top-1 by which an equally accurate variant can be behind the reference."""
_FAST_MARGIN = 5


def create_crossval_job(directory, inputs):
    variants = _create_variants(_set_up_crossval, _set_up_script_crossval, inputs)
    if not inputs.is_seeded:
        variants["shipped, V-JEPA 2 and a probe"] = functools.partial(_set_up_probe, inputs)
    title = "`own-data`, from videos to a cross-validation"
    return _create_job(title, "job", variants, is_single_shot=True, target_baseline_speedup=2)


def create_timeline_job(directory, inputs):
    recording = _write_long_recording(directory, inputs)
    return _create_job(
        "`own-data`, a timeline of a long recording",
        "second of video",
        _create_variants(_set_up_timeline, _set_up_script_timeline, inputs, recording),
        is_single_shot=True,
        target_seconds=1,
        target_baseline_speedup=2.3,
    )


def create_segment_job(_directory, inputs):
    variants = _create_variants(_set_up_segments, _set_up_script_segments, inputs, inputs.recording)
    title = "a warm `Predictor.predict`"
    return _create_job(title, "segment", variants, target_speedup=None, target_baseline_speedup=3)


def create_loop_job(directory, inputs):
    recording = _write_long_recording(directory, inputs, _SMALL_FRAME_SIZE)
    return _create_job(
        "predict 480p, correct, retrain and predict again",
        "job",
        _create_variants(_set_up_correction_loop, None, inputs, recording),
        is_single_shot=True,
        target_speedup=None,
        target_baseline_speedup=5,
    )


def create_fast_job(directory, inputs):
    recording = _write_long_recording(directory, inputs, _SMALL_FRAME_SIZE)
    variants = _create_variants(_set_up_timeline, None, inputs, recording)
    variants["ours"] = functools.partial(_set_up_timeline, inputs, recording, "fast")
    return _create_job(
        "`fast`, a timeline of 480p",
        "second of video",
        variants,
        _FAST_MARGIN,
        is_single_shot=True,
        target_speedup=None,
        target_baseline_speedup=5,
    )


def compare_accuracy(outcomes, reference, margin):
    """Return a description, and whether the accuracy is at most `margin` points below `reference`.

    Both map each sample to whether its action is correct.
    """
    accuracy, reference_accuracy = (
        100 * np.mean([values[key] for key in reference]) for values in (outcomes, reference)
    )
    description = f"action top-1 {accuracy:.1f} against {reference_accuracy:.1f}"
    return description, bool(accuracy >= reference_accuracy - margin)


def _create_job(title, unit, variants, margin=_EQUAL_MARGIN, **options):
    compare = functools.partial(compare_accuracy, margin=margin)
    return Job(title, unit, variants, compare, **options)


def _create_variants(set_up_release, set_up_script, inputs, *arguments):
    """Bind `set_up_release` to each release's project, and `set_up_script` to each precision."""
    variants = {"ours": functools.partial(set_up_release, inputs, *arguments, "own-data")}
    if not inputs.is_seeded:  # A seeded run must work without the repository's history.
        variants[BASELINE] = functools.partial(set_up_release, inputs, *arguments, BASELINE)
    for precision in (
        ("fp32", "auto" if has_reduced_precision() else "int8") if set_up_script else ()
    ):
        variants[f"tuned, {precision}"] = functools.partial(
            set_up_script, inputs, *arguments, precision
        )
    return variants


def _write_long_recording(directory, inputs, frame_size=None):
    """Return `inputs.recording` repeated, and if `frame_size` is given, at that size and 30 fps."""
    directory.mkdir()
    recording = inputs.recording
    if frame_size:
        videos.downsample_video(recording.path, directory / "small.mp4", frame_size)
        recording = recording._replace(path=directory / "small.mp4")
    return videos.repeat_recording(recording, directory / "long.mp4", _RECORDING_REPEAT_COUNT)


def _create_project(inputs, project_name):
    """Return the project of a preset, of `BASELINE`, or of a script, which is any other name."""
    directory = inputs.temporary_directory / "projects" / project_name
    is_preset = project_name in ("own-data", "fast")
    overrides = {} if is_preset or project_name == BASELINE else BASELINE_RECIPE
    if inputs.is_seeded:
        overrides = overrides | _write_seeded_encoders(directory)
    source_directory = get_source_directory(inputs.temporary_directory, project_name == BASELINE)
    project = Installation(source_directory, directory / "epic.toml", overrides)
    if not project.config_path.exists():
        directory.mkdir(parents=True, exist_ok=True)
        preset = project_name if is_preset else "own-data"
        project.run_command("init", "--preset", preset, "--data", inputs.data_directory)
    return project


def _train_project(inputs, project_name):
    project = _create_project(inputs, project_name)
    project.run_command("run")
    return project


def _load_project_config(project):
    return load_config(project.config_path, project.overrides)


def _write_seeded_encoders(directory):
    """Write configs of encoders of the preset's sizes, and return the overrides that select them.

    Their weights are random, so nothing is downloaded.
    """
    import transformers

    size_options = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16}
    encoder_configs = {
        "video": transformers.VJEPA2Config(
            **size_options, architectures=["VJEPA2ForVideoClassification"]
        ),
        "images": transformers.SiglipVisionConfig(
            **size_options, intermediate_size=4096, image_size=256
        ),
    }
    for encoder_name, encoder_config in encoder_configs.items():
        encoder_config.save_pretrained(directory / encoder_name)
        normalisation = json.dumps({"image_mean": [0.5] * 3, "image_std": [0.5] * 3})
        (directory / encoder_name / "preprocessor_config.json").write_text(normalisation)
    overrides = {"train.weights": "random"}
    for branch, encoder_name in {"motion": "video", "scene": "images", "context": "images"}.items():
        overrides[f"train.branches.{branch}.backbone"] = str(directory / encoder_name)
        overrides[f"train.branches.{branch}.class_names"] = False
    return overrides


def _set_up_crossval(inputs, project_name):
    project = _create_project(inputs, project_name)
    shutil.rmtree(project.config_path.parent / "work", ignore_errors=True)

    def run_workload():
        project.run_command("crossval")
        return 1, _read_crossval_outcomes(project)

    return run_workload


def _set_up_script_crossval(inputs, precision):
    project = _create_project(inputs, precision)
    config = _load_project_config(project)
    shutil.rmtree(config.data.work, ignore_errors=True)

    def run_workload():
        from epic_workflow.crossval import cross_validate

        _fill_script_caches(config, precision)
        cross_validate(config)
        return 1, _read_crossval_outcomes(project)

    return run_workload


def _set_up_probe(inputs):
    config = _load_project_config(_create_project(inputs, "probe"))

    def run_workload():
        from benchmarks.scripts.vjepa2_probe import cross_validate_probe

        return 1, cross_validate_probe(config)

    return run_workload


def _read_crossval_outcomes(project):
    """Return whether each segment's out-of-fold action is correct, by segment id."""
    path = project.config_path.parent / "work/crossval/predictions.csv"
    with path.open(encoding="utf-8-sig") as file:
        return {
            row["narration_id"]: (row["action_verb"], row["action_noun"])
            == (row["true_verb"], row["true_noun"])
            for row in csv.DictReader(file)
        }


def _fill_script_caches(config, precision):
    """Extract the features of the project's labelled videos with the script."""
    from benchmarks.scripts.encoders import EmbeddingExtractor
    from epic_extract.job import create_video_collection
    from epic_workflow.steps import list_required_stores

    extractor = EmbeddingExtractor(list_required_stores(config), precision)
    extractor.fill_caches(create_video_collection(config))


def _train_script_project(inputs, precision):
    """Train on the script's features, and return a factory of predictors that extract with it."""
    from epic_workflow.pipeline import run_stages

    config = _load_project_config(_create_project(inputs, precision))
    if not (config.data.work / "embeddings").exists():
        _fill_script_caches(config, precision)
    run_stages(config)
    return functools.partial(_create_script_predictor, config, precision)


def _create_script_predictor(config, precision):
    from benchmarks.scripts.encoders import EmbeddingExtractor
    from epic_workflow.predict import Predictor

    predictor = Predictor(config, cache=False)
    stores = (store for producer in predictor._producers for store in producer.stores)
    predictor._extract = EmbeddingExtractor(stores, precision).fill_caches
    return lambda *arguments: predictor.predict(*arguments).as_dict()


def _set_up_timeline(inputs, recording, project_name):
    project = _train_project(inputs, project_name)
    options = [] if project_name == BASELINE else ["--no-cache"]

    def run_workload():
        timeline = json.loads(project.run_command("predict", recording.path, "--json", *options))
        return timeline["duration"], _score_timeline(timeline, recording.labels)

    return run_workload


def _set_up_script_timeline(inputs, recording, precision):
    create_predictor = _train_script_project(inputs, precision)

    def run_workload():
        timeline = create_predictor()(recording.path)
        return timeline["duration"], _score_timeline(timeline, recording.labels)

    return run_workload


def _set_up_segments(inputs, recording, project_name):
    options = {} if project_name == BASELINE else {"cache": False}
    predict = _train_project(inputs, project_name).start_predictor(**options)
    return functools.partial(_predict_segments, predict, recording)


def _set_up_script_segments(inputs, recording, precision):
    predict = _train_script_project(inputs, precision)()
    return functools.partial(_predict_segments, predict, recording)


def _predict_segments(predict, recording):
    """Predict evenly spaced labels of `recording` one by one. Return their count and outcomes."""
    labels = recording.labels[1 :: max(len(recording.labels) // _SEGMENT_COUNT, 1)][:_SEGMENT_COUNT]
    outcomes = {}
    for label in labels:
        (segment,) = predict(recording.path, [(label.start, label.stop)])["segments"]
        outcomes[label.start] = _is_correct(segment, label)
    return len(labels), outcomes


def _set_up_correction_loop(inputs, recording, project_name):
    trained_project = _train_project(inputs, project_name)
    directory = trained_project.config_path.parent.with_name(f"{project_name}-loop")
    shutil.copytree(trained_project.config_path.parent, directory)
    shutil.copytree(inputs.data_config.videos, directory / "videos")
    video_path = shutil.copy(recording.path, directory / "videos")
    project = Installation(
        trained_project.source_directory,
        directory / "epic.toml",
        trained_project.overrides | {"data.videos": "videos"},
    )

    def run_workload():
        project.run_command("predict", video_path, "--out", "first")
        rows = (",".join(map(str, [recording.path.stem, *label])) for label in recording.labels)
        (directory / "corrected.csv").write_text("\n".join([videos.HEADER, *rows]))
        project.overrides["data.splits.corrected"] = "corrected.csv"
        project.overrides["train.splits"] = ["train", "corrected"]
        project.run_command("run", "--overwrite")
        timeline = json.loads(project.run_command("predict", video_path, "--json"))
        return 1, _score_timeline(timeline, recording.labels)

    return run_workload


def _score_timeline(timeline, labels):
    """Return whether `timeline` has the action of `labels`, at evenly spaced times in each."""
    return {
        time: any(
            segment["start"] <= time < segment["stop"] and _is_correct(segment, label)
            for segment in timeline["segments"]
        )
        for label in labels
        for time in np.linspace(label.start, label.stop, _SAMPLES_PER_LABEL + 2)[1:-1].tolist()
    }


def _is_correct(segment, label):
    action = segment["actions"][0]
    return (action["verb"], action["noun"]) == (label.verb, label.noun)
