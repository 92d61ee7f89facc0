"""Tests of the report in a real browser, and of `epic-extract show`."""

import shutil
from collections import Counter

import h5py
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright
from sklearn.metrics import confusion_matrix, f1_score, precision_score

from epic_ensemble.job import evaluate
from epic_workflow.crossval import cross_validate
from epic_workflow.pipeline import run_stages
from helpers.projects import HEADER
from helpers.videos import steady, write_video

pytestmark = pytest.mark.usefixtures("narrow_resnet18", "brief_timeline_training")

MARKUP = "<b>x</b><img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    executable = next(
        filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
    )
    if executable is None:
        pytest.skip("requires Chromium or Chrome on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


def open_report(browser, project, *options):
    """Write and open the report, and assert that it causes no error, dialog or request."""
    result = project.invoke("epic", "report", *options)
    assert result.exit_code == 0, result.stderr
    page = browser.new_page()
    errors = []
    for event in ("pageerror", "dialog", "console"):
        page.on(event, lambda error: errors.append(error))
    page.on(
        "request",
        lambda request: request.url.startswith(("data:", "file:")) or errors.append(request.url),
    )
    page.goto(shutil.move(project.work / "report.html", project.folder / "alone.html").as_uri())
    assert not errors
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    return page


def read_table(page, selector):
    """Return the cell texts of the visible table rows under `selector`."""
    return [
        row.split("\t") for row in page.locator(f"{selector} tbody tr:visible").all_inner_texts()
    ]


@pytest.mark.slow
def test_report_shows_runs_charts_and_gallery_and_escapes_html(browser, extracted):
    for name in ("train.csv", "val.csv"):
        extracted.edit(name, "onion", MARKUP)
    extracted.edit("val.csv", "A2,A,1.8,2.6,open", "<i>A2,A,1.8,2.6,stir")
    extracted.append(
        "epic.toml",
        '[runs."$a^$ <u>"]\ntask = "verb"\n'
        '[runs.b]\ntask = "verb"\nepochs = 1\n[runs.n]\ntask = "noun"',
    )
    runs = run_stages(extracted.config()).runs
    page = open_report(browser, extracted)
    displayed_top1 = {row[0]: float(row[5]) for row in read_table(page, "#runs")}
    assert displayed_top1 == {
        f"{name} (member)": round(run.accuracy["val"]["top1"], 1) for name, run in runs.items()
    }
    assert page.locator("#curves img").count() == 2
    assert MARKUP in [row[0] for row in read_table(page, "#noun-classes")]
    assert page.locator("i, u, td b").count() == 0
    card = page.locator("figure", has_text="<i>A2")
    assert "stir door, predicted as" in card.inner_text()
    assert card.locator("img").count() == 2  # The frames at 2 and 2.5 s.


def test_report_metrics_match_scores(browser, data):
    logits = data.generate_logits(1)
    (path,) = data.save_scores(**logits)
    page = open_report(browser, data, "--scores", path)
    result = evaluate(data.config(), prior="frequency", scores=[path])
    assert (
        page.locator("#action-top1 strong").inner_text()
        == f"{result.metrics['action']['top1']:.1f}"
    )
    targets = data.pairs["val"][:, 0]
    predictions = logits["verb_output"].argmax(axis=1)
    confusions = Counter(
        (f"v{target}", f"v{prediction}")
        for target, prediction in zip(targets, predictions, strict=True)
        if target != prediction
    )
    rows = read_table(page, "#confusions .columns > div:first-child")
    assert [int(row[2]) for row in rows] == [confusions[row[0], row[1]] for row in rows]
    assert [int(row[2]) for row in rows] == sorted(confusions.values(), reverse=True)[:12]
    for name, training_count, segment_count, top1, precision in read_table(page, "#verb-classes"):
        class_mask = targets == int(name[1:])
        assert (int(training_count), int(segment_count)) == (
            (data.pairs["train"][:, 0] == int(name[1:])).sum(),
            class_mask.sum(),
        )
        assert float(top1) == pytest.approx(
            100 * (predictions == targets)[class_mask].mean(), abs=0.051
        )
        expected = precision_score(class_mask, predictions == int(name[1:]), zero_division=0)
        assert float(precision) == pytest.approx(100 * expected, abs=0.051)
    cells = [[int(cell or 0) for cell in row[1:]] for row in read_table(page, "#verb-matrix")]
    assert cells == confusion_matrix(targets, predictions).tolist()
    displayed_metrics = {row[0]: float(row[1]) for row in read_table(page, "#all-metrics")}
    expected = f1_score(targets, predictions, average="macro")
    assert displayed_metrics["verb macro-F1"] == pytest.approx(100 * expected, abs=0.0051)
    assert [float(row[2]) for row in read_table(page, "#participants")] == pytest.approx(
        100 * (predictions == targets).reshape(10, 20).mean(axis=1)
    )
    corrected_count, regressed_count = (
        int(text.split()[1]) for text in page.locator("#reweighting h3").all_inner_texts()
    )
    assert regressed_count > 0
    assert (corrected_count - regressed_count) / 2 == pytest.approx(
        result.metrics["action"]["top1"] - result.plain["action"]["top1"]
    )
    assert page.locator("figure", has_text="no video to show").count() == 12


def test_report_with_352_classes_fits_viewport_and_filters_and_sorts(browser, data):
    rng = np.random.default_rng(0)
    for split in ("train", "val"):
        rows = [
            f"{split}{index},P{index % 12}_{split},{index},{index + 1},v{index % 125:03},"
            f"container:{'long' * (index % 352 // 30)}{index % 352:03}"
            for index in range(2000)
        ]
        (data.folder / f"{split}.csv").write_text("\n".join([f"{HEADER},verb,noun", *rows]))
    scores = {
        "verb_output": rng.normal(size=(2000, 125)),
        "noun_output": rng.normal(size=(2000, 352)),
    }
    page = open_report(
        browser,
        data,
        "--scores",
        *data.save_scores(narration_id=[f"val{index}" for index in range(2000)], **scores),
    )
    assert len(read_table(page, "#noun-classes")) == 352
    assert page.evaluate("document.documentElement.scrollHeight") < 6500
    matrix = read_table(page, "#noun-matrix")
    assert (len(matrix), matrix[-1][0]) == (61, "(others)")
    assert sum(int(cell or 0) for row in matrix for cell in row[1:]) == 2000
    page.locator("#noun-classes button", has_text="recall").dblclick()
    accuracies = [float(row[3]) for row in read_table(page, "#noun-classes")]
    assert accuracies == sorted(accuracies, reverse=True)
    assert accuracies[0] > 0
    page.fill("#find", "G351")
    assert [row[0][-3:] for row in read_table(page, "#classes")] == ["351"]
    for width in (1280, 390):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_show_draws_boxes_at_cached_coordinates(project):
    write_video(
        project.folder / "videos/A.mp4", steady(5, 4), lambda _: np.zeros((60, 90, 3), np.uint8)
    )
    assert "Run `epic-extract detections`" in project.invoke("epic-extract", "show", "A2").stderr
    project.invoke("epic-extract", "detections")
    with h5py.File(project.find_detection_cache("A"), "r+") as file:
        file["count"][:] = file["time"][:] == 2.5
        file["boxes"][:, 0] = [0.5, 0.25, 0.75, 0.75]
    image = np.array(Image.open(project.invoke("epic-extract", "show", "A2").stdout.strip()))
    assert image.shape == (360, 2 * 540, 3)  # The frames at 2 and 2.5 s.
    assert np.flatnonzero(image[180].max(axis=1) > 100).tolist() == [540 + 270, 540 + 405]
    assert np.flatnonzero(image[:, 540 + 400].max(axis=1) > 100).tolist() == [90, 270]
    assert "Did you mean 'A2'" in project.invoke("epic-extract", "show", "A22").stderr


@pytest.mark.slow
def test_report_evaluates_each_run_and_marks_stale_run(browser, data):
    data.add_run("old", "verb", 3)
    data.edit("val.csv", "val5,val-0,5,6", "val5,val-0,5,7")
    for task in ("verb", "noun"):
        data.add_run(task, task, 1)
    is_correct = data.generate_logits(1)["verb_output"].argmax(axis=1) == data.pairs["val"][:, 0]
    for options in ([], ["--scores", *data.save_scores(**data.generate_logits(2))]):
        page = open_report(browser, data, *options)
        rows = {row[0].split()[0]: row[5] for row in read_table(page, "#runs")}
        assert float(rows["verb"]) == pytest.approx(100 * is_correct.mean())
        assert rows["old"].startswith("runs/old/scores/val.npz is stale")
        assert str(data.folder) not in page.content()


@pytest.mark.slow
def test_report_includes_cross_validation_unless_stale(browser, stacked):
    assert "Run `epic crossval`" in stacked.invoke("epic", "report", "--crossval").stderr
    stacked.edit("train.csv", "1.2,wash,plum,P1", f"1.2,wash,{MARKUP},P1")
    result = cross_validate(stacked.config())
    page = open_report(browser, stacked)
    assert page.locator("#noun-top1 strong").inner_text() == f"{result.metrics['noun']['top1']:.1f}"
    assert [row[1] for row in read_table(page, "#crossval")] == ["P0", "P1", "P2"]
    (markup_row,) = (row for row in read_table(page, "#noun-classes") if row[0] == MARKUP)
    assert markup_row[2:] == ["1", "0.0", "0.0"]
    run_stages(stacked.config())
    val_top1 = evaluate(stacked.config()).metrics["noun"]["top1"]
    assert val_top1 != result.metrics["noun"]["top1"]
    page = open_report(browser, stacked)
    assert page.locator("#noun-top1 strong").inner_text() == f"{val_top1:.1f}"
    assert read_table(page, "#runs")[0][2:4] == ["motion, scene, context", "stack"]
    displayed_metrics = dict(read_table(page, "#crossval-metrics"))
    assert displayed_metrics["noun macro-F1"] == f"{result.metrics['noun']['macro_f1']:.2f}"
    assert "cross-validated" in open_report(browser, stacked, "--crossval").title()
    stacked.edit("val.csv", "leek", "plum")
    assert "have changed" in open_report(browser, stacked).locator("#crossval").inner_text()
    assert "have changed" in stacked.invoke("epic", "report", "--crossval").stderr
