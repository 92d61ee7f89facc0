"""Parsing and validation of annotation tables."""

import csv
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from epic_common.config import DataConfig
from epic_common.errors import EpicError
from epic_common.segments import UNKNOWN_LABEL, clamp_segments
from epic_manifests import tables
from epic_manifests.dataset import load_dataset
from epic_manifests.timestamps import parse_timestamp

VALID_CSV = """narration_id,video_id,start_timestamp,stop_timestamp,verb,noun
007,01,00:00:12.50,00:01:02.00,cut,NA
008,02,00:00:00.00,00:00:01.25,wash,jalapeño
"""


def load_csv(directory, train=VALID_CSV, encoding="utf-8", val=None, nouns=None):
    """Load a dataset from the CSV texts `train` and `val`, with the class list text `nouns`."""
    (directory / "train.csv").write_bytes(train.encode(encoding))
    settings = {"splits": {"train": directory / "train.csv"}}
    if val:
        (directory / "val.csv").write_text(val)
        settings["splits"]["val"] = directory / "val.csv"
    if nouns:
        (directory / "nouns.txt").write_text(nouns)
        settings["noun_classes"] = directory / "nouns.txt"
    return load_dataset(DataConfig(**settings))


def test_cells_are_strings_and_classes_are_sorted(tmp_path):
    dataset = load_csv(tmp_path)
    assert dataset.classes == {"verb": ("cut", "wash"), "noun": ("jalapeño", "NA")}
    segment = dataset.get_split("train")[0]
    assert (segment.id, segment.video_id, segment.start, segment.stop) == ("007", "01", 12.5, 62)
    assert (segment.verb, segment.noun) == (0, 1)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (VALID_CSV.replace("\n", "\r\n"), "utf-8-sig"),
        (VALID_CSV.replace("\n", "\r"), "utf-8"),
        (VALID_CSV.replace(",", "\t"), "utf-16"),
        (VALID_CSV.replace(",", ";").replace(".", ","), "cp1252"),
        (VALID_CSV.replace(",", " , "), "utf-8"),
        (VALID_CSV.replace("video_id", "Video ID").replace("noun", "NOUN"), "utf-8"),
        ("My labels, v2\n\n" + VALID_CSV.replace("\n", "\n,,,,,\n"), "utf-8"),
        ("sep=;\n" + VALID_CSV.replace(",", ";"), "utf-8"),
        (VALID_CSV.replace("00:00:12.50", "12.5").replace("00:01:02.00", "1:02"), "utf-8"),
        (VALID_CSV.replace("ñ", "n\u0303").replace("\n", ",,\n"), "utf-8"),
        (VALID_CSV.replace("00:00:12.50", "1.250000e+01").replace("cut", "cut\0"), "utf-8"),
        (VALID_CSV.replace("cut", '"cut"') + VALID_CSV.splitlines()[0], "utf-8"),
    ],
)
def test_csv_dialects_and_encodings_load_identically(tmp_path, text, encoding):
    assert load_csv(tmp_path, text, encoding) == load_csv(tmp_path)


@pytest.mark.parametrize(
    ("old_text", "new_text", "message"),
    [
        ("00:00:12.50", "soon", "line 2: 'soon' is not a time"),
        ("00:00:12.50", '"1,250"', "line 2: .*1.250 or 1250"),
        ("00:01:02.00", "00:00:72", "line 2: .*must be less than 60"),
        ("00:01:02.00", "12.5", "line 2: .*must be after the start time"),
        ("wash", "", "line 3: verb is empty"),
        ("008", "007", "007: .*line 2, .*line 3"),
        (",02,", ",../02,", "line 3: .*is not a valid path under"),
        ("cut,NA", "cut,salt,pepper", "line 2: the row has 7 cells, but the header has 6"),
        ("cut,NA", 'cut,"NA', "line 2: a quoted cell has no closing quote"),
        ("stop_timestamp", "stop_frame", "no column stop_timestamp"),
        ("verb,noun", "verb,verb", "column verb twice"),
    ],
)
def test_invalid_file_error_reports_line_and_cause(tmp_path, old_text, new_text, message):
    with pytest.raises(EpicError, match=message):
        load_csv(tmp_path, VALID_CSV.replace(old_text, new_text))


# The replacement character indicates a wrong encoding, so the loader rejects it.
@given(
    st.text(
        st.characters(categories=["Lo", "So"], exclude_characters="\ufffd"), min_size=1, max_size=6
    )
)
def test_unicode_labels_are_preserved(tmp_path_factory, noun):
    dataset = load_csv(tmp_path_factory.mktemp("labels"), VALID_CSV.replace("NA", noun))
    assert unicodedata.normalize("NFC", noun) in dataset.classes["noun"]


def test_load_rejects_file_over_row_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_ROWS", 2)
    with pytest.raises(EpicError, match="limit of 2 rows"):
        load_csv(tmp_path)


@given(st.integers(0, 36_000_000))
def test_parse_timestamp_formats_are_equivalent(milliseconds):
    expected_seconds = milliseconds / 1000
    minutes, remainder = divmod(milliseconds, 60_000)
    texts = [
        f"{expected_seconds:.3f}",
        f"{minutes}:{remainder / 1000:.3f}",
        f"{minutes // 60:02}:{minutes % 60:02}:{remainder / 1000:06.3f}".replace(".", ","),
    ]
    assert [parse_timestamp(text) for text in texts] == [expected_seconds] * 3


def test_generated_ids_are_independent_of_row_order(tmp_path):
    header, *rows = [line.partition(",")[2] for line in VALID_CSV.splitlines()]
    segments = load_csv(tmp_path, "\n".join([header, *rows])).get_split("train")
    assert load_csv(tmp_path, "\n".join([header, *rows[::-1]])).get_split("train") == segments[::-1]


def test_class_numbers_take_precedence_over_names(tmp_path):
    rows = ["a,0,1,grab,2.0", "a,1,2,take,2", "a,2,3,take,2", "a,3,4,put,0"]
    dataset = load_csv(
        tmp_path, "\n".join(["video_id,start_timestamp,stop_timestamp,verb,verb_class", *rows])
    )
    assert [segment.verb for segment in dataset.get_split("train")] == [1, 1, 1, 0]
    assert (dataset.classes["verb"], dataset.class_numbers["verb"]) == (("put", "take"), (0, 2))


def test_load_rejects_class_numbers_in_only_one_split(tmp_path):
    val = "uid,video_id,start_timestamp,stop_timestamp,verb,verb_class\n9,01,0,1,cut,1"
    with pytest.raises(EpicError, match=r"verb_class.*val\.csv.*train\.csv"):
        load_csv(tmp_path, val=val)


def test_validation_only_class_is_unknown_and_logged(tmp_path, caplog):
    val = "uid,video_id,start_timestamp,stop_timestamp,verb,noun\n1,01,0,1,Cut.,leek"
    (segment,) = load_csv(tmp_path, val=val).get_split("val")
    assert (segment.verb, segment.noun) == (0, UNKNOWN_LABEL)
    assert "count as misses: leek" in caplog.text


@pytest.mark.parametrize(
    "nouns",
    [
        "NA\nkey\njalapeño\n",
        "noun\nNA\nkey\njalapeño",
        "ID;Name\n2;jalapeño\n0;NA\n1;key\n",
    ],
)
def test_class_list_sets_class_order(tmp_path, nouns):
    dataset = load_csv(tmp_path, nouns=nouns)
    assert dataset.classes["noun"] == ("NA", "key", "jalapeño")
    assert [segment.noun for segment in dataset.get_split("train")] == [0, 2]


def test_last_class_is_not_parsed_as_heading(tmp_path):
    assert load_csv(tmp_path, nouns="NA\njalapeño\nkey").classes["noun"] == (
        "NA",
        "jalapeño",
        "key",
    )


def test_load_rejects_label_outside_class_list(tmp_path):
    with pytest.raises(EpicError, match=r"line 3: 'jalapeño'\. Did you mean 'jalapeno'"):
        load_csv(tmp_path, nouns="NA\njalapeno")


def test_clamp_segments_clamps_small_overrun_and_rejects_large_overrun(tmp_path):
    segments = load_csv(tmp_path).get_split("train")
    assert [segment.stop for segment in clamp_segments(segments, 61.99)] == [61.99, 1.25]
    with pytest.raises(EpicError, match=r"007 \(62.00 s\)"):
        clamp_segments(segments, 52)


@pytest.mark.parametrize(
    ("dataset_name", "class_counts", "split_sizes", "unseen_percent"),
    [
        ("ek55", [125, 352], {"train": 23191, "val": 5281, "test_s1": 8047, "test_s2": 2929}, 10.6),
        ("ek100", [97, 300], {"train": 67217, "val": 9668, "test": 13092}, 3.8),
    ],
)
def test_official_annotations_have_expected_counts(
    shared, dataset_name, class_counts, split_sizes, unseen_percent
):
    directory = shared / "epic" / dataset_name
    dataset = load_dataset(DataConfig(dataset=dataset_name, annotations=directory))
    assert [len(names) for names in dataset.classes.values()] == class_counts
    assert {split: len(segments) for split, segments in dataset.splits.items()} == split_sizes
    train_pairs = {(segment.verb, segment.noun) for segment in dataset.get_split("train")}
    is_unseen = [
        (segment.verb, segment.noun) not in train_pairs for segment in dataset.get_split("val")
    ]
    assert round(100 * sum(is_unseen) / len(is_unseen), 1) == unseen_percent
    with next(directory.glob("*video_info.csv")).open() as file:
        durations = {
            next(iter(row.values())): float(row["duration"]) for row in csv.DictReader(file)
        }
    for video_id, segments in dataset.group_by_video().items():
        assert (
            max(segment.stop for segment in clamp_segments(segments, durations[video_id]))
            <= durations[video_id]
        )
