"""Tests of every command with only verb labels, or only noun labels."""

import csv
import json

import pytest

from helpers.projects import invoke, make_project, read_run_scores

pytestmark = pytest.mark.usefixtures("narrow_resnet18", "brief_timeline_training")


@pytest.fixture(scope="module", params=["verb", "noun"])
def trained_project(request, tmp_path_factory):
    project = make_project(tmp_path_factory.mktemp("one"))
    task = request.param
    for path in (project.folder / "train.csv", project.folder / "val.csv"):
        rows = [line.split(",") for line in path.read_text().splitlines()]
        path.write_text("\n".join(",".join([*row[:4], row[rows[0].index(task)]]) for row in rows))
    project.edit("epic.toml", "[train]\n", '[train]\nprecision = "fp32"\n')
    run_command(project, "epic", "run")
    return project, task


def run_command(project, *command):
    """Invoke `command` in `project`, assert that it exits with 0, and return the result."""
    result = project.invoke(*command)
    assert result.exit_code == 0, result.stderr
    return result


@pytest.mark.parametrize("options", [["--reweight"], ["--prior", "fitted"]])
def test_reweighting_is_skipped_with_log_message(trained_project, options):
    project, task = trained_project
    for output_options in ([], ["--json"], ["--split", "test"]):
        result = run_command(project, "epic-ensemble", *options, *output_options)
        assert result.stdout == run_command(project, "epic-ensemble", *output_options).stdout
        assert "so re-weighting is skipped" in result.stderr
    metrics = json.loads(run_command(project, "epic-ensemble", *options, "--json").stdout)
    targets = {"verb": [1, 0, 0], "noun": [0, 1, 0]}[task]
    predictions = [read_run_scores(project, task)[f"{video_id}2"].argmax() for video_id in "ABC"]
    correct_count = sum(
        prediction == target for prediction, target in zip(predictions, targets, strict=True)
    )
    assert (metrics[task]["top1"], metrics["prior"]) == (
        pytest.approx(100 * correct_count / 3),
        None,
    )


@pytest.mark.parametrize(
    "options", [[], pytest.param(["--prior", "frequency"], marks=pytest.mark.slow)]
)
def test_report_export_and_predict_support_single_task(trained_project, options, tmp_path):
    project, task = trained_project
    run_command(project, "epic", "report", *options)
    page = (project.work / "report.html").read_text()
    assert (f"{task} top-1" in page, "action top-1" in page) == (True, False)
    run_command(project, "epic-extract", "show", "A2")
    run_command(project, "epic", "export", tmp_path / "b", *options)
    predict_command = ["epic", "predict", project.folder / "videos/A.mp4"]
    segment_options = ["--at", "1.8-2.6", "--json"]
    output = run_command(project, *predict_command, *options, *segment_options).stdout
    assert invoke(*predict_command, "--bundle", tmp_path / "b", *segment_options).stdout == output
    top_action = json.loads(output)["segments"][0]["actions"][0]
    assert top_action["score"] == pytest.approx(
        read_run_scores(project, task)["A2"].max(), abs=0.02
    )
    table = run_command(
        project, *predict_command, *options, "--render", tmp_path / "out.mp4"
    ).stdout
    row = next(csv.DictReader(run_command(project, *predict_command, "--csv").stdout.splitlines()))
    assert row["verb"] + row["noun"] == row[task] == table.splitlines()[2].split()[2]
