"""Tests of predictions used as splits: which count as labels, and which files are protected."""

import csv
import json
import re
import shutil

import numpy as np
import pytest
from scipy.stats import binomtest

from epic_common.errors import EpicError
from epic_ensemble.job import evaluate
from epic_manifests.dataset import load_dataset, load_pooled_dataset
from epic_workflow.crossval import cross_validate
from epic_workflow.pipeline import run_stages
from epic_workflow.predict import Predictor
from helpers.exports import format_csv, format_eaf
from helpers.labels import TIME_HEADER, list_rows, write_file
from helpers.projects import Project
from helpers.stacks import write_preset
from helpers.untrimmed import ACTIONS, create_renderer, script
from helpers.videos import steady, texture, write_video

pytestmark = pytest.mark.usefixtures("brief_timeline_training")

CONTROL_CHARACTER_NOUN = "le\x07ek"


@pytest.fixture(scope="module")
def master(stacked_master, tmp_path_factory):
    """A project with a trained stack, and timelines of two new videos of the participant P2."""
    project = stacked_master.copy(tmp_path_factory.mktemp("loop") / "project")
    for split in ("train.csv", "val.csv"):
        project.edit(split, "leek", CONTROL_CHARACTER_NOUN)
    run_stages(project.config())
    for seed, name in {10: "a", 11: "b"}.items():
        project.write_scene(f"P2/{name}", seed, seconds=2)
    predict_directory(project).raise_if_failed()
    return project


@pytest.fixture
def project(master, tmp_path):
    return master.copy(tmp_path / "project")


def predict_directory(project, source=None, **options):
    """Predict videos/P2 into seen/, with the bundle `source` or else the project's config."""
    directory = project.folder
    return Predictor(source or project.config()).predict_all(
        directory / "videos/P2", out=directory / "seen", **options
    )


def create_config(project, split, path, **data_settings):
    """Return a config with `path` added to `split`, and the other `[data]` keys `data_settings`."""
    splits = {"train": ["train.csv"], "val": ["val.csv"]}
    return project.config(
        data={"splits": splits | {split: [*splits.get(split, []), path]}, **data_settings}
    )


def list_val_video_ids(config):
    """Return the subset of the predicted video ids "a" and "b" in the `val` split of `config`."""
    return sorted({row[0] for row in list_rows(load_dataset(config.data), "val")} & {"a", "b"})


@pytest.mark.parametrize("suffix", ["csv", "eaf"])
def test_only_edited_or_accepted_predictions_are_evaluated(project, suffix, caplog):
    shutil.copytree(project.folder / "seen" / suffix, project.folder / "copied")
    assert list_val_video_ids(create_config(project, "val", "copied")) == []
    assert re.search(r"val has \d unedited predictions in 2 videos", caplog.text)
    assert list_val_video_ids(create_config(project, "val", "copied", accepted_videos="b")) == ["b"]
    project.edit(f"copied/a.{suffix}", "wash", "cut")
    assert list_val_video_ids(create_config(project, "val", "copied")) == ["a"]


def test_table_resaved_by_spreadsheet_counts_as_unedited(project):
    with (project.folder / "seen/csv/a.csv").open() as file:
        header, *rows = csv.reader(file)
    resaved_rows = [[row[0], *(time[3:-2] for time in row[1:3]), *row[3:]] for row in rows]
    write_file(
        project.folder, "saved.csv", format_csv([header, *resaved_rows], ";").encode("utf-8-sig")
    )
    assert list_val_video_ids(create_config(project, "val", "saved.csv")) == []


def test_files_without_stamp_are_recognised_by_their_record(project):
    for path in (project.folder / "seen/eaf").iterdir():
        path.write_text(re.sub("<PROPERTY.*</PROPERTY>", "", path.read_text()))
    assert list_val_video_ids(create_config(project, "val", "seen/eaf")) == []


def test_unedited_predictions_train_but_are_excluded_from_folds_and_metrics(project):
    config = create_config(project, "train", "seen/eaf")
    assert {"a", "b"} < load_dataset(config.data).group_by_video().keys()
    assert {"a", "b"}.isdisjoint(load_pooled_dataset(config.data).group_by_video())
    config = create_config(project, "june", "seen/eaf", accepted_videos="a")
    run_stages(config)
    accepted_rows = [row for row in list_rows(load_dataset(config.data), "june") if row[0] == "a"]
    assert evaluate(config, "june").segments == len(accepted_rows)


def test_predictions_of_labelled_video_are_ignored(project):
    project.append("train.csv", "manual,a,0,1,cut,tomato,P0\n")
    dataset = load_dataset(create_config(project, "train", "seen/csv").data)
    assert [row for row in list_rows(dataset) if row[0] == "a"] == [("a", 0, 1, "cut", "tomato")]


@pytest.mark.parametrize("path", ["seen/eaf", "seen"])
def test_correction_is_read_from_the_edited_format(project, path):
    project.edit("seen/csv/a.csv", "wash", "cut")
    config = create_config(project, "val", path)
    assert {row[3] for row in list_rows(load_dataset(config.data), "val") if row[0] == "a"} == {
        "cut"
    }
    project.edit("seen/eaf/a.eaf", "wash", "peel")
    with pytest.raises(EpicError, match=r"a\.csv and .*a\.eaf .* both were edited"):
        load_dataset(create_config(project, "val", "seen").data)


@pytest.mark.parametrize("uses_bundle", [False, True])
def test_file_that_a_split_reads_is_never_replaced(project, uses_bundle):
    project.edit("epic.toml", '"train.csv"', '["train.csv", "seen/eaf/a.eaf"]')
    source = project.folder / "bundle" if uses_bundle else None
    if source:
        Predictor(project.config()).export(source)
    original_contents = {path: path.read_bytes() for path in project.folder.glob("seen/json/*")}
    result = predict_directory(project, source, top=1, overwrite=True)
    assert (result.failed, result.skipped) == ({}, [str(project.folder / "videos/P2/a.mp4")])
    assert [
        path.name for path, content in original_contents.items() if path.read_bytes() != content
    ] == ["b.json"]


@pytest.mark.parametrize("suffix", ["csv", "eaf"])
def test_predictions_load_with_custom_columns_and_class_ids(project, suffix):
    class_ids = {"cut": 3, "wash": 5}
    with (project.folder / "train.csv").open() as file:
        header, *rows = csv.reader(file)
    header[4:6] = "Tat", "Ding"
    write_file(
        project.folder,
        "custom.csv",
        format_csv([[*header, "verb_class"], *([*row, class_ids[row[4]]] for row in rows)]),
    )
    data_settings = {
        "splits": {"train": "custom.csv", "more": f"seen/{suffix}"},
        "columns": {"verb": "Tat", "noun": "Ding"},
    }
    dataset = load_dataset(project.config(data=data_settings).data)
    predicted_segments = json.loads((project.folder / "seen/json/a.json").read_text())["segments"]
    expected = [
        (
            "a",
            segment["start"],
            segment["stop"],
            segment["actions"][0]["verb"],
            segment["actions"][0]["noun"],
        )
        for segment in predicted_segments
    ]
    assert [row for row in list_rows(dataset, "more") if row[0] == "a"] == expected
    assert CONTROL_CHARACTER_NOUN in {row[-1] for row in expected}
    assert {segment.participant for segment in dataset.get_split("more")} == {"P2"}


def test_predictions_load_with_elan_files_that_have_another_tier_name(project):
    write_file(
        project.folder,
        "custom.eaf",
        format_eaf({"steps": [(0, 1000, "cut tomato")]}, ['MEDIA_URL="P0_0.mp4"']),
    )
    dataset = load_dataset(
        project.config(data={"splits": {"train": ["custom.eaf", "seen/eaf"]}}).data
    )
    assert dataset.group_by_video().keys() == {"P0_0", "a", "b"}


def test_videos_with_same_file_name_get_distinct_files_and_ids(project):
    project.write_scene("july/a", 4, seconds=1)
    external_video = write_video(
        project.folder / "card/b.mp4", steady(25, 1), lambda _: texture(64, 96)
    )
    video_paths = [project.folder / "videos/july/a.mp4", external_video]
    predictor = Predictor(project.config())
    predictor.predict_all(
        video_paths, out=project.folder / "seen", everywhere=True
    ).raise_if_failed()
    for suffix in ("csv", "eaf"):
        paths = [str(path) for path in (project.folder / "seen" / suffix).glob("*~*")]
        dataset = load_dataset(project.config(data={"splits": {"train": paths}}).data)
        assert dataset.group_by_video().keys() == {"july/a", "card/b"}


def test_changed_video_header_makes_timeline_stale(project, monkeypatch):
    monkeypatch.setattr("epic_workflow.predict.timeline_directory.fingerprint", lambda _: "same")
    assert not predict_directory(project, overwrite=True).failed
    path = project.folder / "videos/P2/a.mp4"
    content = bytearray(path.read_bytes())
    matrix_offset = content.rindex(b"tkhd") + 44
    for offset in (matrix_offset, matrix_offset + 16):  # A rotation by 180 degrees.
        content[offset : offset + 4] = (-65536).to_bytes(4, signed=True)
    path.write_bytes(content)
    (message,) = predict_directory(project).failed.values()
    assert "the video changed" in message


def test_predictor_uses_new_run_after_labels_lose_a_task(project):
    original_texts = {
        name: (project.folder / name).read_text() for name in ("train.csv", "val.csv")
    }
    for name in original_texts:
        project.edit(name, "verb,noun", "verb,comment")
    run_stages(project.config(), overwrite=True)
    assert Predictor(project.config()).tasks == ["verb"]
    assert list(evaluate(project.config()).metrics) == ["verb"]
    for name, text in original_texts.items():
        write_file(project.folder, name, text)
    assert not run_stages(project.config()).runs["action"].trained
    assert Predictor(project.config()).tasks == ["verb", "noun"]


@pytest.mark.slow
def test_shuffled_labels_stay_at_chance_through_two_rounds(tmp_path):
    def write_scripted_video(video_name, seed):
        write_video(
            tmp_path / f"videos/{video_name}.mp4",
            steady(10, script(seed)[-1][1] + 1),
            create_renderer(seed),
        )

    rng = np.random.default_rng(0)
    rows = []
    for seed in range(12):
        write_scripted_video(name := f"P{seed % 3}_{seed}", seed)
        rows += [[name, start, stop, *ACTIONS[rng.integers(4)]] for start, stop, *_ in script(seed)]
    write_file(
        tmp_path, "train.csv", format_csv([[*TIME_HEADER.split(","), "verb", "noun"], *rows])
    )
    write_preset(tmp_path)
    project = Project(tmp_path)
    paths = ["train.csv"]

    def train_and_evaluate_model():
        config = project.config(data={"splits": {"train": paths}, "val_participants": ["P2"]})
        run_stages(config, overwrite=True)
        return config, evaluate(config), cross_validate(config).pooled

    config, initial_held_out_result, initial_pooled_result = train_and_evaluate_model()
    for round_number, suffix in enumerate(("eaf", "csv"), start=1):
        for seed in range(100 * round_number, 100 * round_number + 6):
            write_scripted_video(f"round{round_number}/P{seed % 3}_{seed}", seed)
        output_directory = tmp_path / f"seen{round_number}"
        Predictor(config).predict_all(
            tmp_path / f"videos/round{round_number}", out=output_directory, everywhere=True
        )
        paths.append(str(output_directory / suffix))
        config, held_out_result, pooled_result = train_and_evaluate_model()
        assert len(load_dataset(config.data).unreviewed_videos) == 4 * round_number
        assert (pooled_result.metrics, pooled_result.timeline.metrics) == (
            initial_pooled_result.metrics,
            initial_pooled_result.timeline.metrics,
        )
        assert held_out_result.segments == initial_held_out_result.segments
        assert (
            held_out_result.timeline.videos["verb"].keys()
            == initial_held_out_result.timeline.videos["verb"].keys()
        )
        for result in (held_out_result, pooled_result):
            hit_count = round(result.metrics["action"]["top1"] * result.segments / 100)
            assert binomtest(hit_count, result.segments, 1 / 4, "greater").pvalue > 0.05
