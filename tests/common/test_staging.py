"""Atomic replacement of a directory."""

import pytest

from epic_common.runtime.staging import stage_directory


def write_file(path, text="content"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def list_entry_names(directory):
    return sorted(path.name for path in directory.iterdir())


def test_stage_directory_deletes_only_abandoned_staging_directories(tmp_path):
    write_file(tmp_path / ".bundle.k1ll3d_x/new/weights")
    write_file(tmp_path / ".bundle.original/notes.txt")
    with stage_directory(tmp_path / "bundle") as directory:
        assert not (tmp_path / ".bundle.k1ll3d_x").exists()
        write_file(directory / "model")
    assert list_entry_names(tmp_path) == [".bundle.original", "bundle"]


def test_stage_directory_preserves_concurrent_writers_directory(tmp_path):
    with stage_directory(tmp_path / "bundle") as outer_directory:
        write_file(outer_directory / "first")
        with stage_directory(tmp_path / "bundle") as inner_directory:
            write_file(inner_directory / "second")
    assert list_entry_names(tmp_path) == ["bundle"]
    assert list_entry_names(tmp_path / "bundle") == ["first"]


def test_stage_directory_preserves_only_backup_until_replaced(tmp_path):
    write_file(backup_path := tmp_path / ".bundle.k1ll3d_x/old/model")
    with pytest.raises(KeyboardInterrupt), stage_directory(tmp_path / "bundle"):
        raise KeyboardInterrupt
    assert backup_path.exists()
    with stage_directory(tmp_path / "bundle") as directory:
        write_file(directory / "model")
    assert list_entry_names(tmp_path) == ["bundle"]
