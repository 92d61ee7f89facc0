"""Tests that each labelling tool's export yields its segments, or a specific error message."""

import io
import itertools
import json
import random
import re
import zipfile

import openpyxl
import pytest

from epic_common import files
from epic_common.config import DataConfig
from epic_common.errors import EpicError, ErrorCollector
from epic_manifests import tables
from epic_manifests.entries import Frame
from epic_manifests.tools import SUFFIXES, check_same_tiers, is_export, read_export
from helpers import exports
from helpers.exports import (
    FRAME_RATE,
    WRITERS,
    Segment,
    create_region,
    format_boris_project,
    format_cvat_track,
    format_cvat_xml,
    format_eaf,
    format_label_studio_json,
)
from helpers.labels import list_rows as get_dataset_rows
from helpers.labels import load_labels, write_file
from helpers.videos import steady, write_video

SEGMENTS = [Segment(3, 9, "cut", "crème fraîche"), Segment(9, 14, "put down", "pan & lid")]
BORIS_COLUMNS = {"verb": "Behavior", "noun": "Modifier #1"}


@pytest.fixture
def warnings():
    return []


@pytest.fixture
def reader(tmp_path, warnings):
    """Return a function that writes `content` to `file_name` and returns its entries.

    The function raises annotation errors, unless the caller passes an `errors` collector.
    """

    def read_entries(file_name, content, errors=None, **settings):
        path = tmp_path / file_name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        collector = ErrorCollector() if errors is None else errors
        label_file = read_export(
            path, DataConfig(splits={"train": path}, **settings), collector, warnings
        )
        if errors is None:
            collector.raise_if_errors()
        return label_file and label_file.entries

    return read_entries


def get_settings(file_name):
    return {
        "frame_rate": FRAME_RATE,
        "columns": BORIS_COLUMNS if file_name.startswith("boris") else {},
    }


def to_rows(entries):
    """Return a sorted (start, stop, *labels) tuple for each of `entries`, with times in seconds."""

    def to_seconds(time):
        return round(
            time.number / (time.rate or FRAME_RATE) if isinstance(time, Frame) else time, 6
        )

    names = ("verb", "noun", "action")
    return sorted(
        (
            *map(to_seconds, entry.span),
            *(entry.cells[name] for name in names if name in entry.cells),
        )
        for entry in entries
    )


def get_expected_rows(segments):
    return sorted((*segment.seconds, segment.verb, segment.noun) for segment in segments)


def generate_segments(rng):
    segments = []
    frame = 0
    for _ in range(rng.randint(1, 6)):
        start = frame + rng.choice([1, 7, 1500])
        frame = start + rng.randint(3, 40)
        labels = rng.choice(["cut", "put down", "NA"]), rng.choice(["玉ねぎ", 'the "pan"', "a<b"])
        segments.append(Segment(start, frame, *labels))
    return segments


@pytest.mark.parametrize("file_name", WRITERS)
def test_each_format_round_trips_segments(reader, tmp_path, file_name):
    for segments in [SEGMENTS, *(generate_segments(random.Random(seed)) for seed in range(10))]:
        entries = reader(file_name, WRITERS[file_name](segments), **get_settings(file_name))
        assert to_rows(entries) == get_expected_rows(segments)
        assert {re.split(r"[/\\]", entry.media[0])[-1] for entry in entries} == {"day 1.mp4"}
    assert is_export(tmp_path / file_name)
    assert (tmp_path / file_name).suffix in SUFFIXES


@pytest.mark.parametrize("file_name", WRITERS)
def test_split_accepts_directory_of_any_format(tmp_path, file_name):
    write_video(tmp_path / "videos/day 1.mp4", steady(FRAME_RATE, 1))
    write_file(tmp_path, f"labels/{file_name}", WRITERS[file_name](SEGMENTS))
    settings = get_settings(file_name) | (
        {} if file_name.startswith("label") else {"frame_rate": None}
    )
    actual = get_dataset_rows(load_labels(tmp_path, splits={"train": "labels"}, **settings))
    assert actual == [("day 1", *row) for row in get_expected_rows(SEGMENTS)]


@pytest.mark.parametrize("file_name", WRITERS)
def test_export_without_annotations_has_no_entries(reader, file_name):
    assert reader(file_name, WRITERS[file_name]([]), **get_settings(file_name)) == []


@pytest.mark.parametrize(
    "file_name", [file_name for file_name in WRITERS if not file_name.endswith(".zip")]
)
def test_windows_encodings_and_crlf_do_not_change_entries(reader, file_name):
    text = WRITERS[file_name](SEGMENTS).replace("\r\n", "\n").replace("\n", "\r\n")
    for encoding in ("utf-8-sig", "utf-16", "cp1252"):
        assert to_rows(
            reader(file_name, text.encode(encoding), **get_settings(file_name))
        ) == get_expected_rows(SEGMENTS)


@pytest.mark.parametrize(
    "text",
    [
        "video_id,start_timestamp,stop_timestamp,verb,noun\na,1,2,cut,onion\n",
        "video_id\tstart\tstop\taction\na\t1.0\t2.0\tcut onion\n",
        "Begin Time,End Time,video,verb\n1,2,a,cut\n",
        "video,start,stop,behavior,status\na,1,2,cut,done\n",
        "",
    ],
)
def test_plain_table_is_not_detected_as_export(reader, tmp_path, text):
    assert reader("train.csv", text) is None
    assert not is_export(tmp_path / "train.csv")


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("boxes.json", '{"images": [], "annotations": [{"bbox": [1, 2, 3, 4]}]}'),
        ("voc.xml", "<annotation><object/></annotation>"),
        ("videos.zip", exports.create_zip({"a.txt": "a"})),
    ],
)
def test_unknown_format_error_lists_supported_formats(reader, tmp_path, file_name, content):
    with pytest.raises(EpicError, match=r"ELAN.*BORIS.*CVAT.*VIA.*Label Studio"):
        reader(file_name, content)
    assert not any(map(is_export, [tmp_path / file_name, tmp_path / "missing.eaf", tmp_path]))


# Tier selection and the verb-noun join.

CUT_TIER = [(0, 1000, "cut")]
PAN_TIER = [(0, 1000, "pan")]


@pytest.mark.parametrize(
    ("tiers", "columns", "expected_cells"),
    [
        (
            {"Verbs": CUT_TIER, "OBJECT": PAN_TIER, "notes": PAN_TIER},
            {},
            {"verb": "cut", "noun": "pan"},
        ),
        ({"verb@P1": CUT_TIER, "noun@P1": PAN_TIER}, {}, {"verb": "cut", "noun": "pan"}),
        ({"verb": CUT_TIER, "noun": []}, {}, {"verb": "cut"}),
        ({"Action": CUT_TIER, "notes": PAN_TIER}, {}, {"action": "cut"}),
        ({"steps": CUT_TIER, "default": []}, {}, {"action": "cut", "tier": "steps"}),
        ({"a": CUT_TIER, "b": PAN_TIER}, {"action": "B"}, {"action": "pan"}),
        ({"a": CUT_TIER, "noun": PAN_TIER}, {"verb": "a"}, {"verb": "cut", "noun": "pan"}),
    ],
)
def test_tiers_are_selected_by_name(reader, tiers, columns, expected_cells):
    assert [entry.cells for entry in reader("a.eaf", format_eaf(tiers), columns=columns)] == [
        expected_cells
    ]


@pytest.mark.parametrize(
    ("tiers", "columns", "message"),
    [
        ({"left": CUT_TIER, "right": PAN_TIER}, {}, r"a\.eaf.*'left', 'right'.*\[data.columns\]"),
        ({"verb": CUT_TIER, "thing": PAN_TIER}, {}, "'thing', 'verb'"),
        ({"action": CUT_TIER, "object": PAN_TIER}, {}, "label tier is ambiguous"),
        ({"verb": [], "notes": PAN_TIER}, {}, "label tier is ambiguous"),
        ({"steps": CUT_TIER}, {"action": "step"}, "no tier 'step'.*Did you mean 'steps'"),
        ({"a": CUT_TIER}, {"verb": "a", "noun": "a"}, "both verb and noun"),
    ],
)
def test_ambiguous_or_invalid_tier_selection_is_rejected(reader, tiers, columns, message):
    with pytest.raises(EpicError, match=message):
        reader("a.eaf", format_eaf(tiers), columns=columns)


def test_check_same_tiers_rejects_different_inferred_tiers(reader, tmp_path):
    def check_files(*file_tiers):
        check_same_tiers(
            {
                tmp_path / f"{index}.eaf": reader("a.eaf", format_eaf(tiers))
                for index, tiers in enumerate(file_tiers)
            }
        )

    check_files({"steps": CUT_TIER}, {"steps": PAN_TIER}, {"notes": []})
    for other_tiers in ({"steps": [], "notes": PAN_TIER}, {"verb": CUT_TIER, "noun": PAN_TIER}):
        with pytest.raises(EpicError, match=r"0\.eaf has only the tier 'steps'.*1\.eaf"):
            check_files({"steps": CUT_TIER}, other_tiers)
    (entry,) = reader("a.eaf", format_eaf({"steps": CUT_TIER}))
    (tmp_path / "val.csv").write_text("video_id,start_timestamp,stop_timestamp,action\n")
    table_entry = entry._replace(cells={"action": "cut"})
    check_same_tiers({tmp_path / "a.eaf": [entry], tmp_path / "val.csv": [table_entry]})


@pytest.mark.parametrize("seed", range(20))
def test_verbs_match_nouns_with_jittered_boundaries(reader, seed):
    rng = random.Random(seed)
    verbs = []
    nouns = []
    expected = []
    time = 200
    for noun in map(str, range(6)):
        start = time
        for _ in range(rng.randint(1, 3)):
            verbs.append((time, time := time + rng.randint(600, 4000), "cut"))
            expected.append((verbs[-1][0] / 1000, time / 1000, "cut", noun))
        nouns.append((start + rng.randint(-120, 120), time + rng.randint(-120, 120), noun))
    rng.shuffle(nouns)
    assert to_rows(reader("a.eaf", format_eaf({"verb": verbs, "noun": nouns}))) == expected


def test_verb_with_zero_or_two_nouns_is_an_error(reader, warnings):
    verbs = [(0, 1000, "cut"), (2000, 3000, "wait"), (4000, 6000, "mix")]
    nouns = [(0, 1000, "pan"), (4000, 5000, "egg"), (5000, 6000, "oil"), (8000, 9000, "lid")]
    entries = reader(
        "a.eaf", format_eaf({"verb": verbs, "noun": nouns}), errors := ErrorCollector()
    )
    assert to_rows(entries) == [(0, 1, "cut", "pan")]
    (message,) = errors
    assert "a2 at 2.000 s: the verb 'wait' has no noun" in message
    assert "the verb 'mix' has the nouns 'egg', 'oil'" in message
    assert "1 noun with no verb (annotation a7 at 8.000 s)" in " ".join(warnings)


@pytest.mark.parametrize(
    "pattern", ["{side} {task}", "{task}@{side}", "{side}{task}", "{task}_{side}"]
)
def test_verb_and_noun_tiers_are_paired_by_shared_name_token(reader, pattern):
    texts = {"Left": {"Verb": "hold", "Noun": "pan"}, "Right": {"Noun": "egg", "Verb": "crack"}}
    tiers = {
        pattern.format(side=side, task=task): [(0, 1000, text)]
        for side in texts
        for task, text in texts[side].items()
    }
    columns = {task: [tier for tier in tiers if task in tier.lower()] for task in ("verb", "noun")}
    entries = reader("a.eaf", format_eaf(tiers), columns=columns)
    assert to_rows(entries) == [(0, 1, "crack", "egg"), (0, 1, "hold", "pan")]


# ELAN.


def test_elan_times_are_offset_by_video_time_origin(reader, tmp_path):
    media = [
        'MEDIA_URL="file:///lab/sound.wav" TIME_ORIGIN="9000"',
        'MEDIA_URL="file:///D:/caf%C3%A9.mp4" RELATIVE_MEDIA_URL="../v/a.mp4" TIME_ORIGIN="500"',
        'MEDIA_URL="file:///lab/side.mp4" TIME_ORIGIN="70"',
    ]
    (entry,) = reader("a.eaf", format_eaf({"action": CUT_TIER}, media, participant="P 1"))
    assert entry.span == (0.5, 1.5)
    assert entry.media[:2] == (str(tmp_path.parent / "v/a.mp4"), "D:/café.mp4")
    assert not any("side" in path or "sound" in path for path in entry.media)
    assert entry.cells["participant_id"] == "P 1"


@pytest.mark.parametrize(
    ("media", "expected"),
    [
        ([], ()),
        (['MEDIA_URL="file:///lab/b.wav"'], ("/lab/b",)),
        (['MEDIA_URL="file:///lab/b.wav" EXTRACTED_FROM="file:///lab/c.mp4"'], ("/lab/c.mp4",)),
    ],
)
def test_elan_without_linked_video_falls_back_to_audio_paths(reader, media, expected):
    assert reader("a.eaf", format_eaf({"action": CUT_TIER}, media))[0].media[:1] == expected


def test_elan_annotations_without_valid_times_are_errors(reader, warnings):
    tiers = {
        "parent": [(0, 1000, ""), (2000, 3000, "")],
        "action@1": [("a1", "cut"), ("a2", "one"), ("a2", "two"), ("a99", "lost"), ("a7", "loop")],
        "action@2": [
            (4000, None, "open"),
            (5000, 6000, ""),
            (7000, 6500, "back"),
            (-5, 9, "early"),
        ],
        "notes": [(None, None, "not read")],
    }
    assert to_rows(reader("a.eaf", format_eaf(tiers), errors := ErrorCollector())) == [
        (0, 1, "cut")
    ]
    assert re.findall(r"annotation (a\d+)", errors[0]) == [
        f"a{annotation_number}" for annotation_number in (4, 5, 6, 7, 8, 10, 11)
    ]
    (warning,) = warnings
    assert "1 annotation with no text" in warning
    assert "1 annotation on the tier 'notes'" in warning


def test_elan_text_parses_every_column_combination(reader):
    segments = [Segment(30, 1900, "cut", "7"), Segment(2000, 2025, "put", "12")]
    names = list(exports.ELAN_FORMATS)
    combinations = [
        formats
        for format_count in (1, 2, 3, 4)
        for formats in itertools.combinations(names, format_count)
    ]
    for formats, has_duration in itertools.product(combinations, (False, True)):
        texts = [exports.format_elan_columns(segments, formats, has_duration)] + [
            exports.format_elan_rows(segments, formats, has_duration, prefix, suffix)
            for prefix in ((), ("",), ("P1",), ("03",))
            for suffix in ((), ("a.eaf", "/lab/a.eaf"))
        ]
        for text in texts:
            assert to_rows(reader("a.txt", text, frame_rate=25)) == get_expected_rows(segments), (
                text
            )


def test_multi_file_elan_text_assigns_media_to_each_row(reader):
    rows = exports.format_elan_rows(SEGMENTS[:1], prefix=("P1",))
    entries = reader("all.txt", f'"#a.eaf"\n{rows}\n"#b.eaf"\n{exports.ELAN_MEDIA}{rows}')
    assert [entry.media for entry in entries] == [("a",), ("/lab/day 1.mp4",)]
    assert entries[0].cells["participant_id"] == "P1"
    (entry,) = reader(
        "all.txt", exports.format_elan_rows(SEGMENTS[:1], suffix=("c.eaf", "/lab/c.eaf"))
    )
    assert entry.media == ("/lab/c", "c")
    (entry,) = reader("all.csv", "Begin Time,End Time,File,action\n1.0,2.0,d.mp4,cut\n")
    assert (entry.media, entry.cells) == (("d.mp4",), {"action": "cut"})


def test_unclosed_quote_in_elan_text_does_not_span_rows(reader):
    entries = reader("a.txt", 'a\t1.0\t2.0\t"cut\na\t3.0\t4.0\tcut 2"\n')
    assert to_rows(entries) == [(1, 2, '"cut'), (3, 4, 'cut 2"')]


@pytest.mark.parametrize(
    ("text", "expected_span"),
    [
        # Drop-frame timecode skips 00:01:00:00 and :01, so :02 is frame 1,800.
        (
            "Begin Time - NTSC\tEnd Time - NTSC\taction\n00:01:00:02\t00:10:00:00\tx",
            (60.06006, 600),
        ),
        ("Begin Time - PAL-50\tBegin Time - PAL-50\tx\n00:00:01:40\t00:00:02:00\tx", (1.8, 2)),
        ("Begin Time - msec\tDuration - msec\taction\n1000\t3000\tx [a12]", (1, 4)),
        ("Anfangszeit - ss.msec\tEndzeit - ss.msec\taction\n1\t2\tx", (1, 2)),
        ("Tier\tBegin Time\tEnd Time\tAnnotation\naction\t1.5\t2.0\tx", (1.5, 2)),
        ('"action","",1.5,2.0,"x"', (1.5, 2)),
        ("action;;1,5;2,0;x", (1.5, 2)),
    ],
)
def test_elan_text_parses_header_and_delimiter_variants(reader, text, expected_span):
    assert to_rows(reader("a.txt", text)) == [(*expected_span, "x")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("action\t00:00:01:05\t00:00:02:00\tcut\n", "data.frame_rate"),
        (exports.ELAN_MEDIA.replace("offset: 0", "offset: 80") + "a\t1.0\t2.0\tx", "offset of 80"),
        ("action\t1\t5\tcut\n", "milliseconds"),
        ("monday\t1.0\t2.0\tcut\tonion\n", "label tier is ambiguous"),
        ("a\t1.0\t2.0\tx\na\t3.0\t4.0\tx\na\t5.0\tsoon\tx\n", "line 3: 'soon'"),
    ],
)
def test_ambiguous_or_invalid_elan_text_is_rejected(reader, text, message):
    with pytest.raises(EpicError, match=message):
        reader("a.txt", text)


# BORIS.


def test_boris_applies_offset_and_splits_events_across_consecutive_videos(reader, warnings):
    times = [(15, 20), (105, 115), (130, 209.999)]
    events = [(time, "", "walk", "None") for pair in times for time in pair]
    project = format_boris_project(
        [*events, (16, "", "blink", "")], ["a.mp4", "b.mp4"], **{"time offset": 10}
    )
    rows = [("walk", "", "STATE", *pair) for pair in times] + [("blink", "", "POINT", 16, 16)]
    source = "player #1:a.mp4;b.mp4|player #2:side.mp4"
    events = exports.format_boris_events(rows, False, source, "100.000;100.000|200.000", 10)
    for entries in (reader("a.boris", project), reader("a.csv", events)):
        actual = [(entry.media[0][-5:], *entry.span) for entry in entries]
        assert actual == [
            ("a.mp4", 5, 10),
            ("a.mp4", 95, 100),
            ("b.mp4", 0, 5),
            ("b.mp4", 20, 99.999),
        ]
    assert ["1 point event" in message for message in warnings] == [True, True]


def test_boris_subtracts_media_creation_time(reader):
    media_info = {"length": {"a.mp4": 50}, "media_creation_time": {"a.mp4": 1.7e9}}
    events = [(1.7e9 + time, "", "walk", "") for time in (2, 3.5)]
    project = format_boris_project(
        events, ["a.mp4"], media_info=media_info, media_creation_date_as_offset=True
    )
    assert to_rows(reader("a.boris", project)) == [(2, 3.5, "walk")]


def test_boris_pairs_events_by_subject_and_reports_unpaired_start(reader):
    events = [(1, "Ann", "cut", "egg"), (2, "Bo", "cut", "egg"), (3, "Ann", "cut", "egg")]
    entries = reader("a.boris", format_boris_project(events), errors := ErrorCollector())
    assert [(entry.span, entry.cells["participant_id"]) for entry in entries] == [((1, 3), "Ann")]
    assert "'cut' of Bo: 1 start and 0 stops" in errors[0]


def test_boris_modifier_applies_only_to_its_behaviour(reader):
    events = [
        (time, "", *labels) for time in (1, 2) for labels in (("cut", "egg"), ("talk", "None"))
    ]
    with pytest.raises(EpicError, match="'talk' has no noun"):
        reader("a.boris", format_boris_project(events))
    with pytest.raises(EpicError, match="'Behavior', 'speed'"):
        reader("a.boris", format_boris_project(events, modifier="speed"))


def test_boris_reads_workbook_with_one_sheet_per_observation(reader):
    workbook = openpyxl.Workbook()
    buffer = io.BytesIO()
    for segment in SEGMENTS:
        sheet = workbook.create_sheet()
        for line in WRITERS["boris-tabular.tsv"]([segment]).splitlines():
            *cells, time = line.split("\t")
            sheet.append([*cells, time if time == "Time" else float(time)])
    workbook.save(buffer)
    assert to_rows(reader("a.xlsx", buffer.getvalue(), columns=BORIS_COLUMNS)) == get_expected_rows(
        SEGMENTS
    )


def test_boris_7_tabular_events_use_metadata_above_header(reader):
    preamble = "Observation id\tx\n\nPlayer #1\ta.mp4\n{}\nTime offset (s)\t2.5\n\n"
    rows = "Time\tMedia file path\tSubject\tBehavior\tStatus\n"
    rows += "3.5\ta.mp4\t\twalk\tSTART\n4.5\ta.mp4\t\twalk\tSTOP\n"
    assert to_rows(reader("a.tsv", preamble.format("") + rows)) == [(1, 2, "walk")]
    with pytest.raises(EpicError, match="several consecutive videos"):
        reader("a.tsv", preamble.format("Player #1\tb.mp4") + rows)


# Label Studio.

WASH_ANNOTATION = {"result": [create_region("videoLabels", 25, 48, "wash")]}
DRY_ANNOTATION = {"result": [create_region("videoLabels", 1, 24, "dry")]}


def test_label_studio_requires_frame_rate_from_config_or_task(reader, warnings):
    with pytest.raises(EpicError, match=r"data\.frame_rate.*24"):
        reader("a.json", format_label_studio_json(WASH_ANNOTATION))
    assert reader("a.json", format_label_studio_json(WASH_ANNOTATION), frame_rate=24)[0].span == (
        Frame(24, 24, on_player_clock=True),
        Frame(48, 24, on_player_clock=True),
    )
    assert to_rows(reader("a.json", format_label_studio_json(WASH_ANNOTATION, fps=12))) == [
        (2, 4, "wash")
    ]
    assert "each task's data (12)" in " ".join(warnings)


def test_label_studio_selects_one_annotation_per_task(reader, warnings):
    for annotations in (
        [WASH_ANNOTATION, DRY_ANNOTATION | {"was_cancelled": True}],
        [DRY_ANNOTATION, WASH_ANNOTATION | {"ground_truth": True}],
    ):
        assert to_rows(reader("a.json", format_label_studio_json(*annotations), frame_rate=24)) == [
            (1, 2, "wash")
        ]
    assert len(warnings) == 2
    assert (
        len(
            reader(
                "a.json", format_label_studio_json(WASH_ANNOTATION, WASH_ANNOTATION), frame_rate=24
            )
        )
        == 1
    )
    with pytest.raises(EpicError, match="task 7: the task has 2 annotations that differ"):
        reader("a.json", format_label_studio_json(WASH_ANNOTATION, DRY_ANNOTATION), frame_rate=24)


@pytest.mark.parametrize(
    ("url", "expected_path"),
    [
        ("/data/upload/3/0a1b2c3d-my_day.mp4", "my day.mp4"),
        ("/data/local-files/?d=lab/a%20b+c.mp4", "lab/a b+c.mp4"),
        ("s3://bucket/20240101-a.mp4", "/bucket/20240101-a.mp4"),
        ("https://example.org/a%20b.mp4?token=1", "/example.org/a b.mp4"),
    ],
)
def test_label_studio_url_resolves_to_video_path(reader, url, expected_path):
    assert (
        expected_path
        in reader("a.json", format_label_studio_json(WASH_ANNOTATION, video=url), frame_rate=24)[
            0
        ].media
    )


def test_label_studio_reads_per_region_choices_and_spans_in_seconds(reader):
    results = [
        create_region(control, 1, 24, text, result_type, region_id)
        for region_id, texts in (("r1", ("cut", "egg")), ("r2", ("hold", "pan")))
        for control, result_type, text in zip(
            ("verb", "noun"), ("timelinelabels", "choices"), texts, strict=True
        )
    ]
    entries = reader("a.json", format_label_studio_json({"result": results}), frame_rate=24)
    assert to_rows(entries) == [(0, 1, "cut", "egg"), (0, 1, "hold", "pan")]
    json_min_row = {
        "video": "a.mp4",
        "annotation_id": 1,
        "verb": [results[0]["value"]],
        "noun": "egg",
    }
    with pytest.raises(EpicError, match=r"noun has no times.*export as JSON"):
        reader("a.json", json.dumps([json_min_row]), frame_rate=24)
    audio_result = {"from_name": "tricks", "value": {"start": 1, "end": 2.5, "labels": ["jump"]}}
    assert to_rows(reader("a.json", format_label_studio_json({"result": [audio_result]}))) == [
        (1, 2.5, "jump")
    ]


def test_label_studio_csv_accepts_long_cells_and_line_breaks(reader):
    values = [
        create_region("a", 2 * index + 1, 2 * index + 2, "x" * 500)["value"] for index in range(300)
    ]
    header = ["annotation_id", "annotator", "id", "lead_time", "note", "steps", "video"]
    text = exports.format_csv([header, [1, 1, 1, 1, "two\nlines", json.dumps(values), "a.mp4"]])
    assert len(reader("a.csv", text, frame_rate=24)) == 300


# CVAT.


def get_frame_ranges(entries):
    return [(entry.media[0], entry.span[0].number, entry.span[1].number) for entry in entries]


def test_cvat_track_is_split_at_outside_shapes_and_label_changes(reader, warnings):
    egg_attributes = {"noun": "egg", "light": "dim"}
    oil_attributes = {"noun": "oil", "light": "dim"}
    shapes = [
        (0, egg_attributes),
        (1, {"noun": "egg ", "light": "bright"}),
        (2, oil_attributes),
        (3, oil_attributes),
        (4, None),
    ]
    body = format_cvat_track(
        "add", [*shapes, (8, oil_attributes), (9, oil_attributes)]
    ) + format_cvat_track("add", [(20, egg_attributes), (21, None)])
    entries = reader("a.xml", format_cvat_xml(body))
    assert [(*entry.span, entry.cells["noun"]) for entry in entries] == [
        (Frame(0), Frame(2), "egg"),
        (Frame(2), Frame(4), "oil"),
        (Frame(8), Frame(10), "oil"),
    ]
    assert "1 annotation of a single frame" in " ".join(warnings)


def test_cvat_project_frame_offsets_accumulate_per_subset(reader):
    step_fields = {"start_frame": 10, "stop_frame": 27, "frame_filter": "step=5", "size": 4}
    tasks = [
        exports.format_cvat_task("a.mp4", id=1, subset="Test", size=50, stop_frame=49),
        exports.format_cvat_task("b.mp4", id=2, subset="Train", **step_fields),
        exports.format_cvat_task("c.mp4", id=3, subset="Train", size=50, stop_frame=49),
    ]
    meta = f"<project><tasks>{''.join(tasks)}</tasks></project>"
    body = format_cvat_track("cut", [(20, {}), (25, {})], 'task_id="2"')
    body += format_cvat_track("cut", [(33, {}), (34, {}), (35, None)], 'task_id="3"')
    assert get_frame_ranges(reader("a.xml", format_cvat_xml(body, meta))) == [
        ("b.mp4", 20, 28),
        ("c.mp4", 3, 5),
    ]
    with pytest.raises(EpicError, match="frame 3 is outside the task's frame range"):
        reader("a.xml", format_cvat_xml(format_cvat_track("cut", [(3, {})], 'task_id="3"'), meta))


def test_cvat_job_has_no_media_and_image_task_is_rejected(reader):
    body = format_cvat_track("cut", [(100, {}), (101, {})])
    job = "<job><mode>interpolation</mode><start_frame>100</start_frame></job>"
    (entry,) = reader("day.xml", format_cvat_xml(body, job))
    assert (entry.media, entry.span) == ((), (Frame(100), Frame(102)))
    with pytest.raises(EpicError, match="set of images"):
        reader("a.xml", format_cvat_xml(body, exports.format_cvat_task("", mode="annotation")))


# VIA.


def test_via_reads_only_temporal_segments(reader, warnings):
    attributes = {"1": {"aname": "Activity"}, "2": {"aname": "Object", "type": 4}}
    regions = [
        (2, [1, 2], [], {"1": "pour"}),
        (1, [3], [2, 1, 1, 5, 5], {"2": "0"}),
        (1, [4, 5], [], {"1": "_DEFAULT"}),
    ]
    (entry,) = reader("a.json", exports.format_via_project(attributes, regions, ["a.mp4", "b.mp4"]))
    assert (entry.media, entry.span, entry.cells["action"]) == (("b.mp4",), (1, 2), "pour")
    assert "1 spatial region (segment m1), 1 annotation with no text" in " ".join(warnings)


def test_via_rejects_option_id_as_label(reader):
    with pytest.raises(EpicError, match="'2' appears to be an option id"):
        reader("a.csv", exports.format_via_segments([Segment(0, 25, "cut", "2")]))


def test_via_reads_valid_checkbox_option_after_invalid_one(reader):
    attributes = {"1": {"aname": "action", "type": 2, "options": {"0": "pour"}}}
    project = exports.format_via_project(attributes, [(1, [1, 2], [], {"1": "9,0"})])
    (entry,) = reader("a.json", project, errors := ErrorCollector())
    assert (entry.span, entry.cells["action"]) == ((1, 2), "pour")
    assert "'9' appears to be an option id" in errors[0]


# Limits and corrupt input.

XML_WITH_ENTITY = '<!DOCTYPE a [<!ENTITY b "ha">]><ANNOTATION_DOCUMENT>&b;</ANNOTATION_DOCUMENT>'
VIA_WITH_NAN = exports.format_via_project(
    {"1": {"aname": "a"}}, [(1, [0, float("nan")], [], {"1": "x"})]
)


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("a.eaf", XML_WITH_ENTITY, "DOCTYPE"),
        ("a.eaf", "<ANNOTATION_DOCUMENT>" + "<a>" * 1000, "nested"),
        ("a.eaf", "<html/>", "not an ELAN file"),
        ("a.boris", "[" * 100_000, "cannot be read as JSON"),
        ("a.eaf", format_eaf({"a": [(0, 360_000_001, "x")]}), "100 hours"),
        ("a.xml", format_cvat_xml(format_cvat_track("x", [(0, {}), (10**12, None)])), "100 hours"),
        (
            "a.json",
            format_label_studio_json({"result": [create_region("a", 1, 10**12, "x")]}),
            "100 hours",
        ),
        ("a.json", VIA_WITH_NAN, "100 hours"),
        (
            "a.json",
            format_label_studio_json({"result": [create_region("a", 1, 9, "\ud800")]}),
            "surrogates",
        ),
        (
            "a.zip",
            exports.create_zip({"a.xml": format_cvat_xml("")}, zipfile.ZIP_BZIP2),
            "compression method",
        ),
        (
            "a.zip",
            exports.create_zip({"a.xml": format_cvat_xml(""), "b.xml": format_cvat_xml("")}),
            "several XML",
        ),
    ],
    ids=range(11),
)
def test_malformed_or_over_limit_input_is_rejected(reader, file_name, content, message):
    with pytest.raises(EpicError, match=message):
        reader(file_name, content, frame_rate=FRAME_RATE)


def test_size_limit_applies_to_decompressed_zip_member(reader, monkeypatch):
    monkeypatch.setattr(files, "MAX_TEXT_BYTES", 2**20)
    with pytest.raises(EpicError, match=r"annotations\.xml exceeds the limit of 1 MiB"):
        reader("a.zip", exports.create_zip({"annotations.xml": format_cvat_xml(" " * 2**20)}))


@pytest.mark.parametrize("file_name", WRITERS)
def test_row_limit_is_enforced(reader, monkeypatch, file_name):
    monkeypatch.setattr(tables, "MAX_ROWS", 20)
    segments = [Segment(3 * index, 3 * index + 2, "cut", "egg") for index in range(30)]
    with pytest.raises(EpicError, match="limit of"):
        reader(file_name, WRITERS[file_name](segments), **get_settings(file_name))


EDGE_CASE_VALUES = [
    None,
    True,
    -1,
    0,
    1e308,
    10**400,
    float("nan"),
    "",
    "x",
    "\ud800",
    [],
    [[]],
    {},
    {"a": {}},
]
FUZZ_TOKENS = [
    "",
    "-1",
    "nan",
    "1e999",
    "9" * 5000,
    '"',
    "\t",
    ",",
    "\n",
    "<",
    "\0",
    "²",
    "[{",
    "a1",
    "0",
]


def _mutate_json(value, rng):
    """Replace or delete one randomly selected node of the JSON `value`, and return the result."""
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.12:
        return rng.choice(EDGE_CASE_VALUES)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del value[key]
    else:
        value[key] = _mutate_json(value[key], rng)
    return value


def mutate_content(file_name, content, rng):
    """Return `content` with random corruption of its bytes, JSON nodes or text tokens."""
    if isinstance(content, bytes):
        index = rng.randrange(len(content))
        return content[:index] + rng.randbytes(1) + content[index + rng.choice([1, 1, 1, 999]) :]
    if file_name.endswith((".json", ".boris")) and rng.random() < 0.8:
        return json.dumps(_mutate_json(json.loads(content), rng))
    tokens = re.split(r"([\w.:]+)", content)
    for _ in range(rng.randint(1, 3)):
        tokens[rng.randrange(len(tokens))] = rng.choice([*FUZZ_TOKENS, rng.choice(tokens)])
    return "".join(tokens[: rng.choice([None, None, None, rng.randrange(len(tokens))])])


@pytest.mark.parametrize("file_name", WRITERS)
def test_fuzzed_file_yields_valid_entries_or_epic_error(reader, tmp_path, file_name):
    rng = random.Random(file_name)
    messages = []
    for _ in range(150):
        content = mutate_content(file_name, WRITERS[file_name](SEGMENTS), rng)
        try:
            entries = reader(file_name, content, ErrorCollector(), **get_settings(file_name))
        except EpicError as error:
            messages.append(str(error))
            continue
        finally:
            is_export(tmp_path / file_name)
        for start, stop, *labels in to_rows(entries or []):
            assert 0 <= start < stop <= 360_000
            assert all(label.encode() for label in labels)
    assert messages
    assert all(file_name in message for message in messages)
