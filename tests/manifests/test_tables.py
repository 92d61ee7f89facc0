"""Annotation tables with alternative headings, units, encodings and layouts."""

import datetime
import zipfile

import openpyxl
import pytest

from epic_common.errors import EpicError
from helpers.labels import TIME_HEADER, list_rows, load_labels, write_file

EXPECTED_ROWS = [("a", 1.5, 62.0, "cut", "onion"), ("b", 0.0, 2.25, "pick up", "olive oil")]


@pytest.mark.parametrize(
    "text",
    [
        "Video,Start,End,Verb,Object\na.mp4,1.5,62,cut,onion\nb,0,2.25,pick up,olive oil",
        "file name;Onset (s);Offset (s);action\na;1,5;62;cut onion\nb;0;2,25;pick up olive oil",
        "clip,start_ms,end_ms,label\na,1500,62000,cut onion\nb,0,2250,pick up olive oil",
        "video,begin,duration,action,noun\na,1.5,60.5,cut,onion\nb,0,2.25,pick up,olive oil",
        "video,t_start,t_end,action,noun\na,1.5,62,cut onion,onion\n"
        "b,0,2.25,pick up olive oil,olive oil",
        f"{TIME_HEADER},start,start_frame,stop_frame,verb,noun,action\na,1.5,62,9,7,8,cut,onion,x\n"
        "b,0,2.25,9,7,8,pick up,olive oil,y",
    ],
)
def test_common_headings_are_recognized_by_default(tmp_path, text):
    assert list_rows(load_labels(tmp_path, text)) == EXPECTED_ROWS


def test_column_mapping_accepts_different_headings_per_split(tmp_path):
    train = "Film,Anfang,Ende,Tat,Ding\na,1.5,62,cut,onion\nb,0,2.25,pick up,olive oil"
    columns = {"video_id": "film", "start_timestamp": "Anfang", "stop_timestamp": "Ende"}
    columns |= {"verb": ["Tat", "Handlung"], "noun": "Ding"}
    dataset = load_labels(
        tmp_path, train, f"{TIME_HEADER},Handlung,noun\nc,0,1,cut,onion", columns=columns
    )
    assert list_rows(dataset) == EXPECTED_ROWS
    assert list_rows(dataset, "val") == [("c", 0, 1, "cut", "onion")]
    with pytest.raises(EpicError, match=r"data.columns.noun names 'Dink', but no label file"):
        load_labels(tmp_path, train, columns=columns | {"noun": "Dink"})


@pytest.mark.parametrize(
    ("train", "val", "message"),
    [
        ("video,start,onset,end,verb\na,0,1,2,cut", None, "any of the columns start, onset"),
        (
            "video,Anfang,Ende,verb\na,0,1,cut\nb,1,2,cut",
            None,
            "Anfang, Ende are numeric.*columns",
        ),
        ("video,verb\na,cut\na,wash", None, "a video has several rows"),
        ("start,end,verb\n0,1,cut", None, "line 2: the file has no video id"),
        (
            f"{TIME_HEADER},verb\na,0,1,cut",
            f"{TIME_HEADER},deed\nb,0,1,cut",
            "val.csv has no verbs.*deed",
        ),
        (
            f"{TIME_HEADER},verb\na,4.62963E-06,1.85185E-05,cut",
            None,
            "line 2: .*fractions of a day",
        ),
        (f"{TIME_HEADER},verb\na,0.041701,0.041724,cut", None, "line 2: .*fractions of a day"),
        ("video,start_frame,stop_frame\na,1.000,2.000", None, "'1.000' is not a frame number"),
    ],
)
def test_load_rejects_ambiguous_table(tmp_path, train, val, message):
    with pytest.raises(EpicError, match=message):
        load_labels(tmp_path, train, val)


@pytest.mark.parametrize(
    ("action_texts", "expected_classes"),
    [
        (["cut onion", "turn on tap"], {"verb": ("cut", "turn on"), "noun": ("onion", "tap")}),
        (["step 1", "step 2"], {"verb": ("step 1", "step 2"), "noun": ()}),
        (["phase A", "phase B"], {"verb": ("phase A", "phase B"), "noun": ()}),
        (["sit down", "stand up"], {"verb": ("sit down", "stand up"), "noun": ()}),
        (
            ["grooming", "nest building", "tail rattling"],
            {"verb": ("grooming", "nest building", "tail rattling"), "noun": ()},
        ),
    ],
)
def test_only_verb_noun_actions_are_split(tmp_path, action_texts, expected_classes):
    table = "".join(f"\na,{index},{index + 1},{text}" for index, text in enumerate(action_texts))
    assert load_labels(tmp_path, f"{TIME_HEADER},action{table}").classes == expected_classes


def test_action_without_noun_requires_actions_setting(tmp_path):
    table = f"{TIME_HEADER},action\na,0,1,cut onion\na,1,2,cut leek\na,2,3,stir"
    with pytest.raises(EpicError, match=r"line 4: 'stir' is not .*data.actions"):
        load_labels(tmp_path, table)
    assert load_labels(tmp_path, table, actions="whole").classes["verb"] == (
        "cut leek",
        "cut onion",
        "stir",
    )
    write_file(tmp_path, "verbs.txt", "get rid of\ntake")
    table = f"{TIME_HEADER},action\na,0,1,get rid of peel\na,1,2,take 2"
    dataset = load_labels(tmp_path, table, actions="verb-noun", verb_classes="verbs.txt")
    assert [row[3:] for row in list_rows(dataset)] == [("get rid of", "peel"), ("take", "2")]


@pytest.mark.parametrize(
    ("encoding", "nouns"),
    [
        ("cp932", ["皿", "鍋", "水", "油", "塩", "肉"]),
        ("gbk", ["锅", "汤"]),
        ("big5", ["鍋", "湯"]),
        ("euc-kr", ["칼", "문"]),
        ("cp1251", ["вода", "дно"]),
        ("koi8-r", ["нож", "лук"]),
        ("cp1250", ["łyżka", "drzwi"]),
        ("cp1250", ["nůž", "čaj"]),
        ("cp1253", ["νερό", "λάδι"]),
        ("cp1254", ["bıçak", "su"]),  # noqa: RUF001
        ("mac-roman", ["café", "thé"]),
    ],
)
def test_legacy_encoding_requires_encoding_setting(tmp_path, encoding, nouns):
    table = f"{TIME_HEADER},noun" + "".join(
        f"\na,{index},{index + 1},{noun}" for index, noun in enumerate(nouns)
    )
    with pytest.raises(EpicError, match=r"train.csv is not valid UTF-8: .*line \d .*data.encoding"):
        load_labels(tmp_path, table.encode(encoding))
    dataset = load_labels(
        tmp_path, table.encode(encoding), table.replace("a,", "b,"), encoding=encoding
    )
    assert (
        [row[3] for row in list_rows(dataset)]
        == [row[3] for row in list_rows(dataset, "val")]
        == nouns
    )


def test_cp1252_fallback_checks_only_used_cells(tmp_path, caplog):
    table = f"{TIME_HEADER},noun,note\na,0,1,crème fraîche,".encode("cp1252") + "заметка".encode(
        "cp1251"
    )
    assert load_labels(tmp_path, table).classes["noun"] == ("crème fraîche",)
    assert "read as cp1252: line 2 has 'crème fraîche'" in caplog.text
    mixed_encoding_bytes = f"{TIME_HEADER},noun\na,0,1,crème\n".encode() + "a,1,2,crème".encode(
        "cp1252"
    )
    with pytest.raises(EpicError, match="not valid UTF-8: line 2"):
        load_labels(tmp_path, mixed_encoding_bytes)


def make_workbook(directory, **sheets):
    """Return an unsaved workbook with the rows of `sheets`, and a path for it in `directory`."""
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes on the labels"])
    for name, table in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in [["My labels"], [], ["Video", "Start", "End", "Action"], *table]:
            sheet.append(row)
    return workbook, directory / "labels.xlsx"


def test_workbook_cells_are_parsed_by_value_and_number_format(tmp_path):
    stop = datetime.timedelta(hours=25, seconds=0.5)
    table = [
        [7, datetime.time(1, 0, 3, 500_000), stop, "cut onion"],
        ["b", 1.5, "0:02", "cut leek"],
    ]
    workbook, path = make_workbook(tmp_path, labels=table)
    workbook["labels"]["A4"].number_format = "000"
    workbook["labels"]["B4"].number_format = "mm:ss.0"
    workbook.save(path)
    assert list_rows(load_labels(tmp_path, splits={"train": path})) == [
        ("007", 3603.5, 90_000.5, "cut", "onion"),
        ("b", 1.5, 2, "cut", "leek"),
    ]
    workbook["labels"]["B4"].number_format = "h:mm"
    workbook.save(path)
    with pytest.raises(EpicError, match=r"sheet 'labels', row 4: '1:00 \(hours and minutes\)'"):
        load_labels(tmp_path, splits={"train": path})


def test_sheets_are_selected_by_split_name_or_setting(tmp_path):
    workbook, path = make_workbook(tmp_path, monday=[["a", 0, 1, "x"]], Val=[["b", 0, 1, "x"]])
    workbook.save(path)
    splits = {"train": path, "val": path}
    with pytest.raises(EpicError, match=r"sheets 'monday', 'Val'.*data.sheets"):
        load_labels(tmp_path, splits=splits)
    dataset = load_labels(tmp_path, splits=splits, sheets="Monday")
    assert [list_rows(dataset, name) for name in splits] == [[("a", 0, 1, "x")], [("b", 0, 1, "x")]]


@pytest.mark.parametrize(
    ("corrupt_xml", "message"),
    [
        (lambda xml: xml + b" " * 2**24, "exceeds the decompressed size limit"),
        (lambda xml: xml.replace(b'<row r="4"', b'<row r="999999999"'), "more than 1,048,576 rows"),
        (lambda xml: b'<!DOCTYPE a [<!ENTITY x SYSTEM "secret.txt">]>' + xml, "is damaged"),
        (lambda xml: xml[:-30], "is damaged"),
    ],
)
def test_load_rejects_malicious_or_damaged_workbook(tmp_path, corrupt_xml, message):
    workbook, path = make_workbook(tmp_path, labels=[["a", 0, 1, "x"]])
    workbook.save(path)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, member_bytes in members.items():
            archive.writestr(
                name, corrupt_xml(member_bytes) if name.endswith("sheet2.xml") else member_bytes
            )
    with pytest.raises(EpicError, match=message):
        load_labels(tmp_path, splits={"train": path})


def test_split_loads_from_file_list_directory_or_shared_table(tmp_path, caplog):
    csv_path = write_file(tmp_path, "labels/1.csv", f"{TIME_HEADER},verb,noun\na,1.5,62,cut,onion")
    text_path = write_file(
        tmp_path, "labels/more/2.txt", "video\tin\tout\taction\nb\t0\t2.25\tpick up olive oil"
    )
    write_file(tmp_path, "labels/readme.txt", "Labelled in May.")
    write_file(tmp_path, "labels/._1.csv", b"\0\5")
    assert (
        list_rows(load_labels(tmp_path, splits={"train": [csv_path, text_path]})) == EXPECTED_ROWS
    )
    assert list_rows(load_labels(tmp_path, splits={"train": "labels"})) == EXPECTED_ROWS
    assert "unknown format: readme.txt" in caplog.text
    shared_path = write_file(
        tmp_path, "all.csv", f"{TIME_HEADER},verb,split\na,0,1,x,Training\nb,0,1,x,validation"
    )
    dataset = load_labels(tmp_path, splits={"train": shared_path, "val": shared_path})
    assert (list_rows(dataset), list_rows(dataset, "val")) == (
        [("a", 0, 1, "x")],
        [("b", 0, 1, "x")],
    )
    write_file(tmp_path, "all.csv", shared_path.read_text() + "\nc,0,1,x,tarin")
    with pytest.raises(EpicError, match="line 4: the split 'tarin'"):
        load_labels(tmp_path, splits={"train": shared_path, "val": shared_path})
