"""Writing and reading bundles: model directories that load offline and contain no code."""

import logging
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from epic_common.errors import EpicError, format_truncated_list
from epic_common.files import compute_digest, compute_file_digest, read_text
from epic_common.models.downloads import download_hub_file
from epic_common.models.plugins import select_plugin_references
from epic_common.models.references import DETECTOR, DETECTOR_WEIGHTS, ModelRef
from epic_common.runtime.staging import stage_directory
from epic_common.stores.runs import RunRecord, read_metadata, read_run_record
from epic_workflow.predict.model_card import CARD_FILE, format_model_card
from epic_workflow.predict.spec import BundleSpec, MemberSpec

log = logging.getLogger("epic.export")

RECORD_FILE = "bundle.json"
_REPOSITORY_PATTERN = re.compile(
    r"(?P<owner>\w[\w-]*)/(?P<name>\w[\w.-]*)(@(?P<revision>[\w./-]+))?"
)
_FILE_SUFFIXES = {
    *(".bin", ".ckpt", ".engine", ".gguf", ".h5", ".hdf5", ".joblib", ".json", ".keras"),
    *(".mlmodel", ".mlpackage", ".npz", ".onnx", ".pb", ".pickle", ".pkl", ".pt", ".pt2"),
    *(".pte", ".pth", ".pyth", ".safetensors", ".tflite", ".torchscript", ".trt", ".ts"),
    *(".7z", ".bz2", ".gz", ".rar", ".tar", ".tgz", ".xz", ".zip", ".zst"),
}


def export_bundle(spec: BundleSpec, directory: Path, overwrite: bool = False) -> None:
    """Write the bundle `spec` to `directory`, atomically.

    Raises:
        EpicError: If `directory` is a file name, contains non-bundle files, or contains a bundle
            and `overwrite` is false.
    """
    if not directory.is_dir() and (
        directory.exists() or directory.suffix.lower() in _FILE_SUFFIXES
    ):
        raise EpicError(
            f"{directory} is a file name. A bundle is a directory of models, detectors and classes "
            "for `epic predict --bundle`, not an archive or another format. Pass a directory, as "
            "in `epic export bundle`."
        )
    if directory.exists() and any(directory.iterdir()):
        if not _has_only_bundle_files(directory):
            raise EpicError(f"{directory} contains other files. Pass a new or empty directory.")
        if not overwrite:
            raise EpicError(f"{directory} contains a bundle. Pass --overwrite to replace it.")
    with stage_directory(directory.resolve()) as staging_directory:
        saved_paths: dict[object, tuple[Path, Path | None]] = {}
        (staging_directory / "models").mkdir()
        members = [_save_member(member, staging_directory, saved_paths) for member in spec.parts]
        members = [
            _map_paths(member, lambda name: Path(name).relative_to(staging_directory).as_posix())
            for member in members
        ]
        exported_spec = spec.model_copy(
            update={
                "parts": members,
                "files": _hash_files(staging_directory, staging_directory.rglob("*")),
            }
        )
        records = {
            member.name: read_run_record(staging_directory / member.model) for member in members
        }
        (staging_directory / CARD_FILE).write_text(
            format_model_card(exported_spec, records), encoding="utf-8"
        )
        exported_spec = exported_spec.model_copy(
            update={"card": compute_file_digest(staging_directory / CARD_FILE)}
        )
        (staging_directory / RECORD_FILE).write_text(exported_spec.to_json(), encoding="utf-8")
    plugins = (select_plugin_references(record.models) for record in records.values())
    for name in sorted({ref.location for refs in plugins for ref in refs.values()}):
        log.info("A bundle contains no code. Copy the module too, and pass --allow-code %s.", name)


def _has_only_bundle_files(directory: Path) -> bool:
    """Return whether `directory` contains a bundle, and no file that the user added or edited."""
    if not (directory / RECORD_FILE).is_file():
        return False
    spec = read_bundle(directory)
    directory = directory.absolute()
    card_path = directory / CARD_FILE
    locations = (
        location for member in spec.parts for location in (member.model, *member.locations.values())
    )
    bundle_paths = [directory / RECORD_FILE, *map(Path, locations)]
    # An edited model card counts as the user's file.
    if card_path.is_file() and compute_file_digest(card_path) == spec.card:
        bundle_paths.append(card_path)
    files = (path for path in directory.rglob("*") if path.is_file())
    return all(any(map(path.is_relative_to, bundle_paths)) for path in files)


def bundle_folder(name: str | Path) -> Path:
    """Return a bundle's local directory, after downloading it if `name` is on Hugging Face.

    Args:
        name: A directory, or a Hugging Face repository as "owner/name" or "owner/name@revision".

    Returns:
        The directory to pass to `Predictor`. A downloaded bundle is in the Hugging Face cache.

    Raises:
        EpicError: If `name` is neither a directory nor a repository that contains a bundle, or if
            a download fails.
    """
    if Path(name).is_dir():
        return Path(name)
    match = _REPOSITORY_PATTERN.fullmatch(str(name))
    # If the owner exists locally, `name` is a mistyped path, which must not be sent to a server.
    if not match or Path(match["owner"]).exists():
        raise EpicError(f"{name} is not a directory. Create a bundle with `epic export`.")
    repository = f"{match['owner']}/{match['name']}"
    hint = f"{name} is not a local directory either."
    record_path = download_hub_file(repository, RECORD_FILE, hint, match["revision"])
    spec = BundleSpec.from_json(read_text(record_path), record_path)
    _check_file_paths(spec, record_path.parent)
    for file in spec.files:
        download_hub_file(repository, file, "Retry the download.", record_path.parent.name)
    return record_path.parent


def read_bundle(directory: Path) -> BundleSpec:
    """Return the spec of the bundle in `directory`, with absolute model paths."""
    path = directory / RECORD_FILE
    if not path.is_file():
        raise EpicError(
            f"{directory} is not a bundle: it has no {RECORD_FILE}. Create one with `epic export`."
        )

    def resolve_path(relative_path: str) -> str:
        if Path(relative_path).name.endswith(".py") or _is_outside_bundle(relative_path):
            raise EpicError(
                f"{path} refers to {relative_path!r}, but a bundle must contain no code and "
                "no path outside its directory."
            )
        if not (directory / relative_path).exists():
            raise EpicError(
                f"{directory / relative_path} is missing. Copy the complete bundle again."
            )
        return str(directory.absolute() / relative_path)

    spec = BundleSpec.from_json(read_text(path), path)
    return spec.model_copy(
        update={"parts": [_map_paths(member, resolve_path) for member in spec.parts]}
    )


def check_bundle_integrity(spec: BundleSpec, directory: Path) -> None:
    """Raise `EpicError` if the bundle in `directory` is corrupt, or mixes files of two exports."""
    _check_file_paths(spec, directory)
    digests = _hash_files(directory, map(directory.joinpath, spec.files))
    reasons = spec.get_stale_reasons({f"the file {name}": digests.get(name) for name in spec.files})
    for member in spec.parts:
        # Format version 1 has no digests, so only the revision and the classes are compared.
        record = read_run_record(Path(member.model))
        has_newer_revision = record.code_revision > spec.code_revision
        if has_newer_revision or record.classes.get(member.task) != spec.classes[member.task]:
            reasons.append(f"the model {member.name} is from another export")
    if reasons:
        raise EpicError(
            f"{directory} failed the integrity check: {format_truncated_list(reasons)}. Copy the "
            "complete bundle again, into an empty directory."
        )


def _check_file_paths(spec: BundleSpec, directory: Path) -> None:
    """Raise `EpicError` if a path in `spec.files` is outside the bundle's `directory`."""
    if any(map(_is_outside_bundle, spec.files)):
        raise EpicError(f"{directory / RECORD_FILE} has a path in `files` outside the bundle.")


def _is_outside_bundle(path: str) -> bool:
    return Path(path).is_absolute() or ".." in Path(path).parts


def _hash_files(directory: Path, paths: Iterable[Path]) -> dict[str, str]:
    """Return the digest of each file among `paths`, keyed by its path relative to `directory`."""
    files = sorted(path for path in paths if path.is_file())
    return {path.relative_to(directory).as_posix(): compute_file_digest(path) for path in files}


def _map_paths(member: MemberSpec, transform: Callable[[str], str]) -> MemberSpec:
    """Return a copy of `member` with `transform` applied to each of its model paths."""
    locations = {key: transform(location) for key, location in member.locations.items()}
    return member.relocate(transform(member.model), locations)


def _save_member(
    member: MemberSpec, directory: Path, saved_paths: dict[object, tuple[Path, Path | None]]
) -> MemberSpec:
    """Write the models of `member` to `directory`, and return a copy that refers to them.

    `saved_paths` caches the paths of the detectors and encoders, so that each is written once.
    """
    from epic_train.engine.checkpoints import read_tensors, write_tensors

    source_path = Path(member.model)
    record, tensors = read_tensors(source_path)
    model_path = directory / "models" / f"{member.name}.safetensors"
    run = member.apply_to_record(record).run
    write_tensors(
        model_path, _redact_record(record), tensors, read_metadata(source_path)["progress"]
    )
    paths: dict[str, Path | None] = {}
    if run.detector:
        from epic_extract.detectors.portable import save_detector

        if (
            key := (member.detector, member.detector_weights, record.revisions[0])
        ) not in saved_paths:
            detector_directory = directory / "detectors" / str(len(saved_paths))
            saved_paths[key] = save_detector(run.detector, record.revisions[0], detector_directory)
        paths[DETECTOR], paths[DETECTOR_WEIGHTS] = saved_paths[key]
    for spec in run.features.values():
        from epic_common.models.encoders import describe_encoder, save_encoder

        revision = ref.revision if (ref := record.models[spec.model_key]) else ""
        if (
            encoder_key := (spec.backbone, spec.weights, spec.pooling, revision)
        ) not in saved_paths:
            saved_paths[encoder_key] = directory / "encoders" / str(len(saved_paths)), None
            save_encoder(spec, describe_encoder(spec, revision), saved_paths[encoder_key][0])
        paths[spec.model_key] = saved_paths[encoder_key][0]
    member = member.relocate(
        str(model_path), {key: str(path) for key, path in paths.items() if path}
    )
    return member.model_copy(
        update=dict.fromkeys(("micro_batch", "detector_batch", "clip_features"))
    )


def _redact_record(record: RunRecord) -> RunRecord:
    """Return `record` without the ids and times of its training videos, and without URLs."""
    models = record.models | {
        key: ModelRef(location="./private", digest=compute_digest(ref.location))
        for key, ref in record.models.items()
        if ref and "://" in ref.location
    }
    pairs = record.pairs if "action" in record.run.heads else ()
    gaps = record.gaps and record.gaps.remove_video_names()
    redacted_fields = {"trained_on": (), "detector_origins": (), "pairs": pairs, "gaps": gaps}
    return record.model_copy(update={**redacted_fields, "models": models})
