"""Class numbers, class lists, and labels of unknown classes."""

import difflib

import numpy as np
import openpyxl
import pytest

from epic_common import errors
from epic_common.errors import EpicError
from epic_common.segments import UNKNOWN_LABEL
from epic_ensemble.job import evaluate
from epic_train.job import train
from helpers.labels import TIME_HEADER, list_rows, load_labels, write_file


def format_table(video, *labels):
    """Return a CSV text with a one-second segment of `video` for each "verb,number" in `labels`."""
    lines = (f"\n{video},{index},{index + 1},{label}" for index, label in enumerate(labels))
    return f"{TIME_HEADER},verb,verb_class" + "".join(lines)


@pytest.mark.parametrize(
    ("val_labels", "message"),
    [
        (
            ["open,0"],
            r"val.csv line 2: 'open' is class 0, but .*train.csv line 3: 'open' is class 1",
        ),
        (
            ["pour,1"],
            r"val.csv line 2: 'pour' is class 1, but .*train.csv line 3: 'open' is class 1",
        ),
    ],
)
def test_class_number_conflict_error_reports_both_lines(tmp_path, val_labels, message):
    with pytest.raises(EpicError, match=message):
        load_labels(tmp_path, format_table("a", "cut,0", "open,1"), format_table("b", *val_labels))


def test_class_list_workbook_warns_about_unread_sheets(tmp_path, caplog):
    workbook = openpyxl.Workbook(write_only=True)
    for title, class_name in (("verbs", "cut"), ("nouns", "onion")):
        sheet = workbook.create_sheet(title)
        sheet.append(["name"])
        sheet.append([class_name])
    workbook.save(tmp_path / "classes.xlsx")
    dataset = load_labels(tmp_path, format_table("a", "cut,0"), verb_classes="classes.xlsx")
    assert dataset.classes["verb"] == ("cut",)
    assert "only the sheet 'verbs' is read, not 'nouns'" in caplog.text


def test_new_synonym_is_accepted_if_training_has_synonyms(tmp_path):
    dataset = load_labels(
        tmp_path, format_table("a", "cut,0", "cut,0", "chop,0"), format_table("b", "slice,0")
    )
    assert list_rows(dataset, "val") == [("b", 0, 1, "cut")]


@pytest.mark.parametrize(
    "text",
    [
        "Lift 1\nFold 2\nSet down 3\n",
        "1 Lift\n2 Fold\n3 Set down",
        "3,Set down\n1,Lift\n2,Fold",
        "Lift\t1\r\nFold\t2\r\nSet down\t3",
        "1. Lift\n2. Fold\n3. Set down",
        "My verbs\nid;name\n1;Lift\n2;Fold\n3;Set down",
    ],
)
def test_class_list_formats_parse_to_names_and_numbers(tmp_path, text, caplog):
    write_file(tmp_path, "verbs.txt", text)
    dataset = load_labels(tmp_path, format_table("a", "Fold,2", ",3"), verb_classes="verbs.txt")
    assert dataset.classes["verb"] == ("Lift", "Fold", "Set down")
    assert [row[3] for row in list_rows(dataset)] == ["Fold", "Set down"]
    assert "no training example, which cannot be learnt: Lift." in caplog.text


@pytest.mark.parametrize(
    "class_names",
    [["step 1", "step 2"], ["step 1", "phase 2"], ["lift", "tilt, then drop"], ["a, b"]],
)
def test_class_names_may_contain_numbers_and_commas(tmp_path, class_names):
    for quote in ("", '"'):
        write_file(
            tmp_path, "verbs.txt", "\n".join(f"{quote}{name}{quote}" for name in class_names)
        )
        dataset = load_labels(
            tmp_path, f'{TIME_HEADER},verb\na,0,1,"{class_names[-1]}"', verb_classes="verbs.txt"
        )
        assert list(dataset.classes["verb"]) == class_names


def test_unnumbered_class_list_rejects_one_based_numbers(tmp_path):
    write_file(tmp_path, "verbs.txt", "lift\nfold\nwipe")
    with pytest.raises(EpicError, match="line 2: 'lift' is class 1, but is listed as 0"):
        load_labels(tmp_path, format_table("a", "lift,1", "fold,2"), verb_classes="verbs.txt")


def test_unused_numbers_are_skipped_and_validation_only_number_is_logged(tmp_path, caplog):
    dataset = load_labels(
        tmp_path, format_table("a", "open,1", "cut,3"), format_table("b", "pour,2")
    )
    assert load_labels(tmp_path, splits={name: tmp_path / f"{name}.csv" for name in dataset.splits})
    assert dataset.classes["verb"] == ("open", "cut")
    assert dataset.get_split("val")[0].verb == UNKNOWN_LABEL
    assert caplog.text.count("count as misses: pour 2 (") == 1
    padded_dataset = dataset.fill_class_gaps("verb")
    assert padded_dataset.classes["verb"] == ("0", "open", "2", "cut")
    assert [segment.verb for segment in padded_dataset.get_split("train")] == [1, 3]


def test_fuzzy_matching_is_limited_to_listed_unknown_labels(tmp_path, monkeypatch):
    search_queries = []

    def record_search(query, *args, **kwargs):
        search_queries.append(query)
        return difflib.get_close_matches(query, *args, **kwargs)

    monkeypatch.setattr(errors, "get_close_matches", record_search)
    train, val = (
        f"{TIME_HEADER},noun"
        + "".join(f"\n{video},{index},{index + 1},{video}{index}" for index in range(200))
        for video in "ab"
    )
    assert {segment.noun for segment in load_labels(tmp_path, train, val).get_split("val")} == {
        UNKNOWN_LABEL
    }
    assert len(search_queries) == 20


@pytest.mark.slow
def test_legacy_run_with_placeholder_classes_is_reused(extracted):
    for name in ("train.csv", "val.csv"):
        extracted.edit(name, "verb,", "verb,verb_class,")
        for class_name, class_number in (("open", 1), ("cut", 3)):
            extracted.edit(name, f"{class_name},", f"{class_name},{class_number},")
    # Release 0.2.0 added placeholder classes for the unused class numbers.
    write_file(extracted.folder, "verbs.csv", "id,name\n0,0\n1,open\n2,2\n3,cut")
    legacy_config = extracted.config(data={"verb_classes": "verbs.csv"})
    train(legacy_config, "verb")
    assert not train(extracted.config(), "verb").trained
    with np.load(extracted.work / "runs/verb/scores/val.npz") as file:
        expected = 100 * np.mean(file["verb_output"][:, [1, 3]].argmax(axis=1) == [0, 1, 1])
    assert evaluate(extracted.config(), runs={"verb": 1}).metrics["verb"]["top1"] == expected
