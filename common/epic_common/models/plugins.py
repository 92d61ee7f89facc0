"""Import of user-defined classes. Only names that the user specifies are ever imported."""

import hashlib
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from epic_common.config import Config, is_plugin
from epic_common.errors import EpicError, format_count, format_suggestion, wrap_load_errors
from epic_common.files import compute_digest, stage_file
from epic_common.models.references import ModelRef, Models

if TYPE_CHECKING:
    from torch import nn

_imported_sources: dict[str, tuple[str | None, bytes]] = {}
"""Path and source of each module at the time that `_import_module` imported it."""


@dataclass(frozen=True)
class Plugins:
    """An importer of user-defined classes, restricted to an allowlist."""

    allowed_names: frozenset[str] = frozenset()
    """Names, such as "my_module:MyFusion", that can be imported."""
    directory: Path = Path()
    """Directory that is searched for modules, in addition to `sys.path`."""

    @classmethod
    def from_config(cls, config: Config) -> Self:
        """Allow the classes that `config` names, and search the config file's directory."""
        runs = (config.train, *config.runs.values())
        names = {name for run in runs for name, *_ in run.plugin_calls}
        return cls(frozenset(names), config.directory)

    def create_reference(self, plugin_name: str) -> ModelRef:
        """Return a reference to `plugin_name` with a digest of its source, without running it."""
        source_hash = hashlib.sha256(_read_source(self._find_module_spec(plugin_name))).hexdigest()
        return ModelRef(
            location=plugin_name,
            digest=compute_digest([plugin_name.partition(":")[2], source_hash]),
        )

    def resolve_references(self, models: Models) -> Models:
        """Return `models` with each plugin replaced by an allowed one that has the same source.

        Raises:
            EpicError: If a plugin is not allowed, is missing, or has been edited since training.
        """
        return models | {
            key: self._resolve_reference(ref)
            for key, ref in select_plugin_references(models).items()
        }

    def save_sources(self, models: Models, directory: Path) -> None:
        """Copy each plugin's source to `directory`, so that it can be restored after an edit."""
        for ref in select_plugin_references(models).values():
            with stage_file(directory / _get_source_copy_name(ref)) as temporary_path:
                temporary_path.write_bytes(_read_source(self._find_module_spec(ref.location)))

    def load_class(self, plugin_name: str, argument_count: int, options: Mapping[str, Any]) -> Any:
        """Import and return the class `plugin_name`.

        Raises:
            EpicError: If it is not allowed, cannot be imported, or does not accept
                `argument_count` positional arguments and the keyword arguments `options`.
        """
        spec = self._find_module_spec(plugin_name)
        class_name = plugin_name.partition(":")[2]
        with self._extend_import_path(plugin_name):
            module = _import_module(spec)
        if not callable(plugin_class := getattr(module, class_name, None)):
            raise EpicError(
                f"{spec.origin} has no {class_name}.{format_suggestion(class_name, vars(module))}"
            )
        try:
            (signature := inspect.signature(plugin_class)).bind(*[0] * argument_count, **options)
        except TypeError as error:
            raise EpicError(
                f"{plugin_name}{signature} does not accept "
                f"{format_count(argument_count, 'argument')} and the options {dict(options)}: "
                f"{error}."
            ) from error
        return plugin_class

    def build_module(self, name: str, *arguments: Any, **options: Any) -> "nn.Module":
        """Instantiate the class `name`, which must be an `nn.Module` with an integer `width`."""
        from torch import nn

        plugin_class = self.load_class(name, len(arguments), options)
        with self._extend_import_path(name, f" with the options {options}" if options else ""):
            module = plugin_class(*arguments, **options)
        if not isinstance(module, nn.Module) or not isinstance(getattr(module, "width", None), int):
            raise EpicError(f"{name} must be a torch.nn.Module that sets `width` to an integer.")
        return module

    def _resolve_reference(self, ref: ModelRef) -> ModelRef:
        """Return the reference of an allowed class that has the same digest as `ref`."""
        for plugin_name in sorted(self.allowed_names):
            with suppress(EpicError):
                if (candidate_ref := self.create_reference(plugin_name)) == ref:
                    return candidate_ref
        raise EpicError(
            f"{self._find_module_spec(ref.location).origin} has been edited since the model was "
            f"trained with it. Restore it from the run's code/{_get_source_copy_name(ref)}, or "
            "retrain."
        )

    def _find_module_spec(self, plugin_name: str) -> ModuleSpec:
        """Return the module spec of `plugin_name`, which must be in `allowed_names`."""
        if plugin_name not in self.allowed_names:
            raise EpicError(
                f"The model was trained with the class {plugin_name}, which is not imported "
                "automatically. If you trust it, specify it in the config or, with a bundle, "
                f"pass --allow-code {plugin_name}."
            )
        module_name = plugin_name.partition(":")[0]
        directory = self.directory.resolve()
        if module_name.endswith(".py"):
            raise EpicError(f"{plugin_name}: remove .py from the module name.")
        top_level_name = module_name.partition(".")[0]
        other_paths = [path for path in sys.path if Path(path).resolve() != directory]
        with self._extend_import_path(plugin_name):
            local_spec, other_spec = (
                PathFinder.find_spec(top_level_name, paths)
                for paths in ([str(directory)], other_paths)
            )
            if local_spec and local_spec.origin:
                if top_level_name in sys.stdlib_module_names or (other_spec and other_spec.origin):
                    raise EpicError(f"{local_spec.origin} shadows another module. Rename the file.")
                if top_level_name == module_name:
                    return local_spec
            if spec := importlib.util.find_spec(module_name):
                return spec
        raise EpicError(
            f"{plugin_name}: there is no {module_name}.py in {directory}, and the module is "
            "not installed."
        )

    @contextmanager
    def _extend_import_path(self, plugin_name: str, error_context: str = "") -> Iterator[None]:
        """Prepend `directory` to `sys.path`, and wrap `plugin_name`'s errors in `EpicError`."""
        sys.path.insert(0, directory := str(self.directory.resolve()))
        importlib.invalidate_caches()
        try:
            with wrap_load_errors(plugin_name + error_context):
                yield
        finally:
            sys.path.remove(directory)


def select_plugin_references(models: Models) -> dict[str, ModelRef]:
    """Return the entries of `models` that are user-defined classes."""
    return {key: ref for key, ref in models.items() if ref and is_plugin(ref.location)}


def _get_source_copy_name(ref: ModelRef) -> str:
    return f"{ref.location.partition(':')[0]}-{ref.digest}.py"


def _read_source(spec: ModuleSpec) -> bytes:
    """Return the module's source with LF line endings, so that copies have one hash on any OS."""
    if not (spec.has_location and spec.origin):
        return spec.name.encode()
    return Path(spec.origin).read_bytes().replace(b"\r\n", b"\n")


def _import_module(spec: ModuleSpec) -> Any:
    """Import the module of `spec`, or reload it if its source has changed, as in a notebook."""
    if not isinstance(spec.loader, SourceFileLoader):
        return importlib.import_module(spec.name)
    version = spec.origin, _read_source(spec)
    if spec.name not in sys.modules or _imported_sources.get(spec.name) != version:
        _imported_sources.pop(spec.name, None)
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        # Compile the source, because cached bytecode misses an edit within the same second.
        exec(compile(version[1], spec.loader.path, "exec"), vars(module))
        _imported_sources[spec.name] = version
    return sys.modules[spec.name]
