"""Per-frame labels, ActivityNet's JSON, `start stop label` text, event logs and video sheets."""

import io
import itertools
import json
import random

import openpyxl
import pytest

from epic_common.errors import EpicError
from helpers.exports import format_csv
from helpers.labels import list_rows, load_labels, write_file
from helpers.videos import steady, texture, write_video

FRAME_RATE = 25
FRAME_COUNT = 200
CLASSES = ["dig", "groom_é", "NA"]


def list_frame_labels(segments, background):
    labels = [background] * FRAME_COUNT
    for start, stop, name in segments:
        labels[start:stop] = [name] * (stop - start)
    return labels


def list_frame_flags(segments):
    """Return a row for each frame, with a 0 or 1 for each of `CLASSES`."""
    return [[int(label == name) for name in CLASSES] for label in list_frame_labels(segments, None)]


def create_workbook(sheets):
    """Return the bytes of an xlsx file with `sheets`, which maps sheet names to rows."""
    workbook = openpyxl.Workbook(write_only=True)
    buffer = io.BytesIO()
    for name, sheet_rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in sheet_rows:
            sheet.append(row)
    workbook.save(buffer)
    return buffer.getvalue()


def build_ms_tcn(segments):
    return {"groundTruth/a.txt": "\n".join(list_frame_labels(segments, "background")) + "\n"}


def build_ms_tcn_numbers(segments):
    names = ["SIL", *CLASSES]
    return {
        "groundTruth/a.txt": "".join(
            f"{names.index(label)}\n" for label in list_frame_labels(segments, "SIL")
        ),
        "mapping.txt": "".join(f"{index} {name}\n" for index, name in enumerate(names)),
    }


def build_deepethogram(segments):
    body = (
        [frame, int(not any(flags)), *flags]
        for frame, flags in enumerate(list_frame_flags(segments))
    )
    text = format_csv([["", "background", *CLASSES], *body])
    return {"a_labels.csv": text, "a_predictions.csv": text.replace("dig", "other")}


def build_frame_table(segments):
    body = (["a.mp4", *pair] for pair in enumerate(list_frame_labels(segments, ""), start=1))
    return {"frames.csv": format_csv([["video", "frame", "label"], *body], ";")}


def build_feral(segments):
    names = ["other", *CLASSES]
    labels = {"a.mp4": list(map(names.index, list_frame_labels(segments, "other")))}
    return {"f.json": json.dumps({"labels": labels, "class_names": dict(enumerate(names))})}


def build_feral_multilabel(segments):
    project = {
        "class_names": dict(enumerate(CLASSES)),
        "labels": {"a.mp4": list_frame_flags(segments)},
    }
    return {"f.json": json.dumps(project | {"splits": {"train": ["a.mp4"]}})}


def build_activitynet(segments):
    annotations = [
        {"segment": [start / FRAME_RATE, stop / FRAME_RATE], "label": name}
        for start, stop, name in segments
    ]
    video = {"subset": "training", "duration": 8, "annotations": annotations}
    return {"anet.json": json.dumps({"version": "1.3", "database": {"a": video}})}


def build_jigsaws(segments):
    return {"a.txt": "".join(f"{start + 1} {stop} {name} \r\n" for start, stop, name in segments)}


def build_seconds_text(segments):
    return {
        "a.txt": "".join(
            f"{start / FRAME_RATE} {stop / FRAME_RATE} {name}\n" for start, stop, name in segments
        )
    }


def list_events(segments, start_type="State start", stop_type="State stop"):
    """Return a (seconds, class name, event type) row for the start and stop of each segment."""
    return [
        (frame / FRAME_RATE, name, event_type)
        for *boundaries, name in segments
        for frame, event_type in zip(boundaries, (start_type, stop_type), strict=True)
    ]


def build_observer_text(segments):
    header = ["Time_Relative_sf", "Behavior", "Event_Type", "Observation"]
    body = (
        [f"{time:.3f}".replace(".", ","), *cells, "a"] for time, *cells in list_events(segments)
    )
    return {
        "log.txt": format_csv([header, *body, ["0,5", "blink", "Point", "a"]], ";").encode("utf-16")
    }


def build_observer_start_rows(segments):
    header = ["Time_Relative_sf", "Duration_sf", "Observation", "Behavior", "Event_Type"]
    body = (
        [start / FRAME_RATE, (stop - start) / FRAME_RATE, "a", name, "State start"]
        for start, stop, name in segments
    )
    return {"log.xlsx": create_workbook({"Sheet1": [header, *body]})}


def build_event_table(segments):
    return {
        "a.csv": format_csv(
            [["time", "behaviour", "status"], *list_events(segments, "START", "STOP")]
        )
    }


def build_video_sheets(segments):
    header = ["BEHAVIOR", "START_FRAME", "END_FRAME"]
    sheets = {
        "a": [header, *([name, start, stop] for start, stop, name in segments)],
        "b": [header],
    }
    return {"scores.xlsx": create_workbook(sheets)}


FILE_BUILDERS = [value for name, value in list(globals().items()) if name.startswith("build_")]


@pytest.fixture(scope="module")
def video_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("videos")
    image = texture(16, 16)
    for name in ("a", "v_b", "c_capture1", "a name that is longer than a sheet's"):
        write_video(
            directory / f"{name}.mp4", steady(FRAME_RATE, FRAME_COUNT / FRAME_RATE), lambda _: image
        )
    return directory


@pytest.fixture
def dataset_loader(tmp_path, video_directory):
    """Return a function that writes `files` to a new directory and loads them as a dataset."""
    directory_numbers = itertools.count()

    def load_files(files, **settings):
        directory = tmp_path / str(next(directory_numbers))
        for name, content in files.items():
            write_file(directory, f"labels/{name}", content)
        return load_labels(
            directory, **{"splits": {"train": "labels"}, "videos": video_directory, **settings}
        )

    return load_files


def generate_segments(seed):
    """Return random segments, some of them adjacent. Adjacent segments have different classes."""
    rng = random.Random(seed)
    boundaries = sorted(rng.sample(range(0, FRAME_COUNT + 1, 5), 9))
    return [
        (start, stop, CLASSES[(index + seed) % 3])
        for index, (start, stop) in enumerate(itertools.pairwise(boundaries))
        if index not in (2, 5)
    ]


@pytest.mark.parametrize("build_files", FILE_BUILDERS)
def test_each_format_round_trips_segments(dataset_loader, build_files):
    for segments in map(generate_segments, range(4)):
        expected = [
            ("a", start / FRAME_RATE, stop / FRAME_RATE, name) for start, stop, name in segments
        ]
        dataset = dataset_loader(build_files(segments))
        assert sorted(list_rows(dataset)) == expected
        assert not dataset.coverage


def test_tab_delimiter_and_total_row_do_not_change_segments(dataset_loader):
    segments = generate_segments(0)
    expected = list_rows(dataset_loader(build_deepethogram(segments)))
    tsv_text = build_deepethogram(segments)["a_labels.csv"].replace(",", "\t")
    assert list_rows(dataset_loader({"a.tsv": tsv_text})) == expected
    body = [[name, start, stop] for start, stop, name in segments]
    total_row = ["Total", *(sum(row[column] for row in body) for column in (1, 2))]
    assert (
        list_rows(
            dataset_loader(
                {"a.csv": format_csv([["label", "start_frame", "stop_frame"], *body, total_row])}
            )
        )
        == expected
    )


def test_column_settings_do_not_apply_to_formats_without_tiers(dataset_loader):
    files = build_ms_tcn([(0, 50, "dig")]) | {"b.csv": "video,start,stop,Tat\nv_b,0,1,dig"}
    assert len(list_rows(dataset_loader(files, columns={"verb": "Tat"}))) == 2


def test_per_frame_labels_at_different_rate_require_frame_rate(dataset_loader):
    files = {"a.txt": "dig\n" * 40 + "background\n" * 40}
    with pytest.raises(EpicError, match=r"80 per-frame labels span 3\.2 s.*frame_rate.* 10 if"):
        dataset_loader(files)
    assert list_rows(dataset_loader(files, frame_rate=10)) == [("a", 0, 4, "dig")]
    assert dataset_loader(files, frame_rate=25).coverage == {"a": [(0, 3.2)]}
    assert len(list_rows(dataset_loader(files, frame_rate=10, background=[]))) == 2


def test_feral_video_in_val_and_test_is_read_as_val_with_warning(dataset_loader, caplog):
    project = {
        "class_names": {0: "dig"},
        "labels": dict.fromkeys(("a.mp4", "v_b.mp4"), [0] * FRAME_COUNT),
        "splits": {"train": ["a.mp4"], "val": ["v_b.mp4"], "test": ["v_b.mp4"]},
    }
    splits = dict.fromkeys(("train", "val"), "labels/f.json")
    dataset = dataset_loader({"f.json": json.dumps(project)}, splits=splits)
    assert list_rows(dataset, "val") == [("v_b", 0, 8, "dig")]
    assert "both `val` and `test` are read only as `val`: v_b.mp4" in caplog.text


def test_ms_tcn_split_list_loads_without_videos(dataset_loader):
    files = {f"groundTruth/{name}.txt": "dig\n" * 30 for name in "xy"}
    files["splits/train.split1.bundle"] = "y.txt\n"
    splits = {"train": "labels/splits/train.split1.bundle"}
    assert list_rows(dataset_loader(files, splits=splits, frame_rate=15)) == [("y", 0, 2, "dig")]
    with pytest.raises(EpicError, match=r"video is missing.*data\.frame_rate"):
        dataset_loader(files, splits=splits)


def test_coverage_excludes_unlabelled_deepethogram_frames(dataset_loader):
    body = (
        [frame, *([0, 1] if frame < 50 else [1, 0] if frame < 100 else [-1, -1])]
        for frame in range(200)
    )
    dataset = dataset_loader({"a_labels.csv": format_csv([["", "background", "dig"], *body])})
    assert (list_rows(dataset), dataset.coverage) == ([("a", 0, 2, "dig")], {"a": [(0, 4)]})


def test_thumos_remaps_splits_clips_segments_and_ignores_ambiguous_ranges(dataset_loader, caplog):
    def create_video(subset, *annotations):
        annotation_records = [{"segment": span, "label": label} for *span, label in annotations]
        return {"subset": subset, "duration": 8.0, "annotations": annotation_records}

    database = {
        "a": create_video("Validation", (1, 3, "Diving"), (2, 5, "Ambiguous"), (9, 10, "Diving")),
        "b": create_video("Test", (7, 9.5, "Diving")),
    }
    splits = dict.fromkeys(("train", "val"), "labels/t.json")
    dataset = dataset_loader({"t.json": json.dumps({"database": database})}, splits=splits)
    assert list_rows(dataset) + list_rows(dataset, "val") == [
        ("a", 1, 3, "Diving"),
        ("v_b", 7, 8, "Diving"),
    ]
    assert dataset.coverage == {"a": [(0, 3), (5, float("inf"))]}
    assert "1 annotation starting after the video's stated duration" in caplog.text


@pytest.mark.parametrize(
    ("file_name", "text", "expected"),
    [
        (
            "c.txt",
            "26\t50\tG1\n51\t75\tG2",
            [("c_capture1", 1, 2, "G1"), ("c_capture1", 2, 3, "G2")],
        ),
        ("a.txt", "Start Stop Gesture\n0 24 G1\n25 49 G2", [("a", 0, 1, "G1"), ("a", 1, 2, "G2")]),
        ("a.csv", "25,50,G1\n50,75,G2", [("a", 1, 2, "G1"), ("a", 2, 3, "G2")]),
        ("a.txt", "start_s stop_s label\n1 2 cut onion", [("a", 1, 2, "cut", "onion")]),
        ("a.txt", "start_ms stop_ms label\n1000 2500 G1", [("a", 1, 2.5, "G1")]),
    ],
)
def test_segment_text_time_unit_is_detected(dataset_loader, file_name, text, expected):
    assert list_rows(dataset_loader({file_name: text})) == expected


def test_truncated_sheet_name_resolves_to_video(dataset_loader):
    video_name = "a name that is longer than a sheet's"
    sheet = [["start", "stop", "label"], [1, 2, "dig"]]
    dataset = dataset_loader({"s.xlsx": create_workbook({video_name[:31]: sheet, "a": sheet})})
    assert [row[0] for row in list_rows(dataset)] == [video_name, "a"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.txt": "1 3 G1\n4 7 G2"}, r"a\.txt.*\n.*line 1.*frames or seconds"),
        ({"a.txt": "1 30 G1\n31 60 G2\n61 G3\n70 80 G1"}, r"line 3: '61 G3' is not"),
        ({"a.txt": "dig\n" * 99 + "\n" + "dig\n" * 100}, r"a\.txt: line 100 is empty"),
        ({"a.txt": "dig\n" * 199 + "dgi", "mapping.txt": "0 dig"}, "line 200 has 'dgi'"),
        ({"a.csv": ",dig\n0,1\n1,0.7"}, r"a\.csv: line 3: dig is '0\.7'"),
        (
            {"a.csv": "time,behavior,status\n1,x,start\n2,x,start\n3,x,stop"},
            "line 2, 'x': 2 starts",
        ),
        (
            {"f.json": '{"class_names": {"0": "x"}, "labels": {"a": [0, 3]}}'},
            "'a': frame 1 does not",
        ),
        (
            {"a.json": '{"database": {"a": {"annotations": [{"segment": [1]}]}}}'},
            "'a': annotations.0",
        ),
        (
            {"s.xlsx": create_workbook({name: [["start", "stop"], [1, 2]] for name in "az"})},
            "no video is named 'z'",
        ),
    ],
)
def test_error_message_names_file_and_location(dataset_loader, files, message):
    with pytest.raises(EpicError, match=message):
        dataset_loader(files)


@pytest.mark.parametrize("build_files", [build_ms_tcn, build_deepethogram, build_jigsaws])
def test_row_limit_is_enforced(dataset_loader, build_files, monkeypatch):
    monkeypatch.setattr("epic_manifests.tables.MAX_ROWS", 3)
    with pytest.raises(EpicError, match="limit of 3 rows"):
        dataset_loader(build_files(generate_segments(0)))
