"""Reading of the archives in tests/released, whose models omit their large, seeded kernels."""

import functools
import json
import zipfile
from pathlib import Path

import pytest

from helpers.projects import Project
from helpers.seeded import generate_kernel

ARCHIVES = Path(__file__).parents[1] / "released"
SEGMENT_OPTIONS = ("--at", "0.1-0.5", "--at", "1.23-2.9", "--at", "2.05")
PREDICTIONS = {
    "segments": ("C.mp4", *SEGMENT_OPTIONS),
    "timeline": ("A.mp4", "--window", "0.8", "--stride", "0.5"),
}
"""The video and options of each `epic predict` whose JSON output the archives contain."""


def build_predict_arguments(directory, prediction_name):
    """Return the `epic` arguments for `PREDICTIONS[prediction_name]` in the project `directory`."""
    video, *options = PREDICTIONS[prediction_name]
    return ["predict", str(directory / "videos" / video), *options, "--top", "6", "--json"]


def is_seeded(shape):
    """Return whether a tensor of `shape` is generated from a seed, and so omitted."""
    return len(shape) > 1 and shape[0] >= 64


@functools.cache
def _generate_kernel_bytes(tensor_name, shape):
    return generate_kernel(tensor_name, shape).tobytes()


def _parse_layout(model_bytes):
    """Return a safetensors header, and each tensor's (name, shape, start, stop) in file order."""
    header = model_bytes[: 8 + int.from_bytes(model_bytes[:8], "little")]
    entries = json.loads(header[8:])
    del entries["__metadata__"]
    tensors = [
        (name, tuple(entry["shape"]), *entry["data_offsets"]) for name, entry in entries.items()
    ]
    return header, sorted(tensors, key=lambda tensor: tensor[2])


def strip_kernels(model_bytes):
    """Return the safetensors file `model_bytes` without the data of its seeded kernels."""
    header, tensors = _parse_layout(model_bytes)
    body = memoryview(model_bytes)[len(header) :]
    return header + b"".join(
        body[start:stop] for _, shape, start, stop in tensors if not is_seeded(shape)
    )


def fill_kernels(stripped_bytes):
    """Return the safetensors file `stripped_bytes` with its seeded kernels restored."""
    header, tensors = _parse_layout(stripped_bytes)
    chunks = [header]
    offset = len(header)
    for name, shape, start, stop in tensors:
        if is_seeded(shape):
            chunks.append(_generate_kernel_bytes(name, shape))
        else:
            chunks.append(stripped_bytes[offset : offset + stop - start])
            offset += stop - start
    return b"".join(chunks)


def unpack_project(archive_name, directory):
    """Extract `archive_name`, restore each model byte for byte, and return the `Project`."""
    with zipfile.ZipFile(ARCHIVES / archive_name) as archive:
        archive.extractall(directory)
    for path in list(directory.rglob("*.stripped")):
        path.with_suffix("").write_bytes(fill_kernels(path.read_bytes()))
        path.unlink()
    return Project(directory)


def assert_contains(actual, expected, tolerance, json_path="json"):
    """Assert that `actual` matches `expected` within `tolerance`, ignoring additional keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value, tolerance, f"{json_path}.{key}")
    elif isinstance(expected, list):
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_contains(*pair, tolerance, f"{json_path}[{index}]")
    else:
        assert actual == pytest.approx(expected, abs=tolerance), json_path


def get_stdout(result):
    """Assert that the command's `result` has exit code 0, and return its standard output."""
    assert result.exit_code == 0, result.output
    return result.stdout


def assert_prints_stored_json(result, project, file_stem, tolerance=1e-4):
    """Assert that `result`'s output matches the stored `{file_stem}.json` within `tolerance`."""
    expected = json.loads((project.folder / f"{file_stem}.json").read_text())
    for key in ("video", "predictions"):  # These are paths, and the project has moved.
        expected.pop(key, None)
    assert_contains(json.loads(get_stdout(result)), expected, tolerance)
