"""Rendering of text in any script, on frames of any aspect ratio."""

import base64

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from epic_common import fonts
from epic_common.drawing import annotate_frame
from epic_common.errors import EpicError
from epic_common.stores.detections import Box
from epic_common.video import read_frames
from epic_common.video.reader import VideoReader
from epic_extract import runner
from epic_extract.detectors import mmdet_models
from epic_workflow.pipeline import run_stages
from epic_workflow.predict.prediction import ActionScore, PredictedSegment
from epic_workflow.predict.render import render_video
from epic_workflow.report.charts import plot_training_curves
from helpers.projects import invoke
from helpers.videos import steady, write_video

pytestmark = pytest.mark.usefixtures("narrow_resnet18")

BLACK_FRAME = np.zeros((64, 96, 3), np.uint8)


def find_font_or_skip(font_name):
    paths = [path for path in fonts._list_installed_fonts() if font_name in path]
    return paths[0] if paths else pytest.skip("requires fonts-noto-core and fonts-noto-cjk")


@pytest.fixture
def uninstalled_font(monkeypatch):
    """The path of a CJK font, with the list of installed fonts mocked as empty."""
    font = find_font_or_skip("NotoSansCJK-Regular")
    monkeypatch.setattr(fonts, "_list_installed_fonts", list)
    fonts.split_font_runs.cache_clear()
    yield font
    fonts.split_font_runs.cache_clear()


def crop_text_mask(image):
    mask = image.convert("L").point(lambda level: 255 * (level > 127))
    return np.asarray(mask.crop(mask.getbbox()))


@pytest.mark.parametrize(
    ("text", "font"),
    [
        ("切る", "NotoSansCJK-Regular"),
        ("칼", "NotoSansCJK-Regular"),
        ("क्षत्रिय", "NotoSansDevanagari-Regular"),
        ("น้ำผึ้ง", "NotoSansThai-Regular"),
        ("کھولیں", "NotoSansArabic-Regular"),
    ],
)
def test_caption_matches_pillow_shaping_with_script_font(text, font):
    expected = Image.new("L", (300, 200))
    font = find_font_or_skip(font)
    face = ImageFont.truetype(font, 56, layout_engine=ImageFont.Layout.RAQM)
    ImageDraw.Draw(expected).text((14, 100), text, 255, face, anchor="ls")
    actual = crop_text_mask(annotate_frame(BLACK_FRAME, 1200, (), text, font))
    assert actual.shape == pytest.approx(crop_text_mask(expected).shape, abs=1)
    assert actual.sum() == pytest.approx(crop_text_mask(expected).sum(), rel=0.05)
    # Placeholder glyphs would render identically in either order.
    text_first, text_last = (
        annotate_frame(BLACK_FRAME, 360, (), caption) for caption in (f"{text} 문", f"문 {text}")
    )
    assert text_first != text_last != annotate_frame(BLACK_FRAME, 360, (), f"扉 {text}")


def test_split_font_runs_preserves_words_and_bidi_order():
    find_font_or_skip("NotoSansCJK-Regular"), find_font_or_skip("NotoSansDevanagari")
    words = [word for word, _ in fonts.split_font_runs("cut प्याज़ قطع 2 بصل 玉 0.93") if word != " "]
    assert words == ["cut", "प्याज़", "بصل", "2", "قطع", "玉", "0.93"]


def test_unrenderable_text_error_names_missing_dependency(uninstalled_font, monkeypatch, tmp_path):
    for text, family in [("切る", "Noto Sans CJK"), ("มด", "Noto Sans Thai")]:
        with pytest.raises(EpicError, match=f"{family}.*data.font"):
            annotate_frame(BLACK_FRAME, 360, [Box([0, 0, 1, 1], text, 1)])
    with pytest.raises(EpicError, match="is not a font file"):
        fonts.check_font_coverage([], tmp_path / "gone.ttf")
    monkeypatch.setattr(fonts.features, "check", lambda _: False)
    with pytest.raises(EpicError, match="FriBiDi"):
        annotate_frame(BLACK_FRAME, 360, (), "قطع")


@pytest.mark.slow
def test_commands_fail_early_without_font_except_report(project, uninstalled_font, monkeypatch):
    project.edit("train.csv", "cut", "切る"), project.edit("val.csv", "cut", "切る")
    run_stages(project.config())
    output_path = project.folder / "out.mp4"
    bundle = project.folder / "bundle"
    project.invoke("epic", "export", bundle)
    predict_arguments = [
        "predict",
        project.folder / "videos/A.mp4",
        "--at",
        1,
        "--render",
        output_path,
    ]
    with monkeypatch.context() as patch:
        patch.setattr(runner, "run_producer", lambda *_: pytest.fail("extracted"))
        assert "data.font" in project.invoke("epic", *predict_arguments).stderr
    assert "data.font" in project.invoke("epic-extract", "show", "B2").stderr
    assert (
        invoke("epic", *predict_arguments, "--bundle", bundle, "--font", uninstalled_font).exit_code
        == 0
    )
    with monkeypatch.context() as patch:
        boxes = [Box([0.1, 0.1, 0.5, 0.5], "玉葱", 0.9)]
        patch.setattr("epic_workflow.report.gallery.read_boxes", lambda *_: boxes)
        assert project.invoke("epic", "report").exit_code == 0
    page = (project.work / "report.html").read_text()
    assert "#1&nbsp;<bdi>玉葱" in page
    assert "data:image/jpeg" in page
    project.edit("epic.toml", "[data]", f'[data]\nfont = "{uninstalled_font}"')
    assert project.invoke("epic", *predict_arguments, "--overwrite").exit_code == 0
    assert project.invoke("epic-extract", "show", "B2").exit_code == 0
    monkeypatch.setattr(mmdet_models, "_get_configured_classes", lambda _: ("มด", "a", "b"))
    monkeypatch.setattr(runner, "run_producer", lambda *_: pytest.fail("extracted"))
    assert "Noto Sans Thai" in project.invoke("epic", *predict_arguments, "--overwrite").stderr


def test_chart_labels_are_svg_text():
    assert (
        "切る"
        in base64.b64decode(plot_training_curves({"切る": [{"loss": 1}]}).split(",")[1]).decode()
    )


@pytest.mark.parametrize(
    ("shape", "size", "region"),
    [((16, 4096), (360, 1440), (177, 183, 0, 1440)), ((4096, 16), (720, 288), (0, 720, 143, 145))],
)
def test_extreme_aspect_ratio_is_padded_to_fit_caption(tmp_path, shape, size, region):
    frame = np.full((*shape, 3), 255, np.uint8)
    expected = np.zeros(size, bool)
    expected[region[0] : region[1], region[2] : region[3]] = True
    assert np.array_equal(np.asarray(annotate_frame(frame, size[0])).max(axis=2) > 0, expected)
    annotated_frame = np.asarray(annotate_frame(frame, size[0], [Box([0, 0, 1, 1], "pan", 0.1)]))
    assert (
        0 < annotated_frame[region[1] - 1, region[2]].min() < 255
    )  # The box is on the frame's corner.
    video = write_video(tmp_path / "v.mp4", steady(10, 0.3), lambda _: frame)
    segment = PredictedSegment(0, 0.1, [ActionScore("cut", "onion", 1)], {}, {})
    render_video(VideoReader(video), [segment], None, tmp_path / "out.mp4")
    (image,) = read_frames(tmp_path / "out.mp4", [0])
    assert image.shape[:2] == (size[0] + size[0] // 18, size[1])  # Includes the timeline bar.
    assert image[:30, :100].max() > 200
