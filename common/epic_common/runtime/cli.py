"""Options, logging and error handling that are common to all commands."""

import functools
import io
import logging
import sys
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from epic_common.errors import EpicError
from epic_common.runtime.allocator import keep_freed_memory
from epic_common.runtime.progress import ProgressLogHandler
from epic_common.runtime.signals import raise_on_stop_signal

CONTEXT_SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 100}
_PATH_FLAGS = ("boxes", "detector", "weights")
Command = Callable[..., None]


@contextmanager
def handle_user_errors() -> Iterator[None]:
    """Log to stderr, treat SIGTERM as Ctrl-C, and report user errors without a traceback."""
    keep_freed_memory()
    for stream in (sys.stdout, sys.stderr):
        # Windows encodes redirected output in its ANSI code page, which covers few characters.
        if isinstance(stream, io.TextIOWrapper) and not stream.isatty():
            stream.reconfigure(encoding="utf-8", errors=stream.errors)
    logger = logging.getLogger("epic")
    handler = ProgressLogHandler()
    logger.addHandler(handler)
    previous_level = logger.level
    previous_propagate = logger.propagate
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        with raise_on_stop_signal():
            yield
    except (EpicError, OSError) as error:
        raise click.ClickException(str(error)) from error
    except KeyboardInterrupt:
        click.echo("\nStopped. Run the same command to resume.", err=True)
        sys.exit(130)
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
        logger.propagate = previous_propagate


def pass_config(**flags: str) -> Callable[[Command], Command]:
    """Add --config, --work, --set and `flags` to a command, and call it with the `Config`.

    `flags` maps an option's name to the section whose key of that name it overrides.
    """

    def decorate_command(command: Command) -> Command:
        @functools.wraps(command)
        def invoke_with_config(path: Path, overrides: dict[str, Any], **kwargs: Any) -> None:
            from epic_common.config_file import load_config

            command(load_config(path, overrides), **kwargs)

        return pass_overrides(**flags)(invoke_with_config)

    return decorate_command


def pass_overrides(**flags: str) -> Callable[[Command], Command]:
    """Add the options of `pass_config`, and call the command with the config path and overrides."""

    def decorate_command(command: Command) -> Command:
        @functools.wraps(command)
        def invoke_with_overrides(
            config: Path, work_directory: Path | None, settings: tuple[str, ...], **kwargs: Any
        ) -> None:
            overrides = dict(map(parse_setting, settings))
            if work_directory is not None:
                overrides["data.work"] = work_directory.absolute()
            for name, section in flags.items():
                if (value := kwargs.pop(name)) is not None:
                    is_path = name in _PATH_FLAGS and Path(value).exists()
                    overrides[f"{section}.{name}"] = (
                        str(Path(value).absolute()) if is_path else value
                    )
            with handle_user_errors():
                command(config, overrides, **kwargs)

        path_type = click.Path(path_type=Path)
        options = [
            click.option("--config", type=path_type, default="epic.toml", show_default=True),
            click.option(
                "--work", "work_directory", type=path_type, help="Directory for all outputs."
            ),
            click.option(
                "--set",
                "settings",
                multiple=True,
                metavar="SECTION.KEY=VALUE",
                help="Override any setting of the config. May be repeated.",
            ),
            *(
                click.option(f"--{name.replace('_', '-')}", help=f"Override {section}.{name}.")
                for name, section in flags.items()
            ),
        ]
        decorated_command: Command = invoke_with_overrides
        for option in reversed(options):
            decorated_command = option(decorated_command)
        return decorated_command

    return decorate_command


def parse_setting(setting: str) -> tuple[str, Any]:
    """Split "SECTION.KEY=VALUE" into key and value. The value is parsed as TOML if it is valid."""
    key, separator, text = (token.strip() for token in setting.partition("="))
    if not separator or "." not in key:
        raise click.BadParameter(
            f"{setting!r} is not SECTION.KEY=VALUE, such as train.epochs=10.", param_hint="--set"
        )
    try:
        return key, tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return key, text
