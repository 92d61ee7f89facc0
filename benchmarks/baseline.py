"""Running this release or the baseline release in a subprocess, as a user does."""

import functools
import io
import json
import os
import subprocess
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path

BASELINE = "d2a9cd3"
"""The commit that the speed targets of the `own-data` preset are relative to."""
BASELINE_RECIPE = {
    "train.branches.motion.from_video": False,
    "train.branches.scene.fixed_grid": False,
    "train.branches.context.fixed_grid": False,
}
"""The overrides that give today's `own-data` preset the settings that it has in `BASELINE`."""
_PACKAGE_DIRECTORIES = "common", "data_manifests", "ensemble", "extract", "train_heads", "workflow"
_REPOSITORY = Path(__file__).parents[1]
_RUN_COMMAND = "from epic_workflow.cli import main; main()"
_SERVE_PREDICTIONS = """
import json, sys
from epic_common.config_file import load_config
from epic_common.runtime.allocator import keep_freed_memory
from epic_workflow.predict import Predictor
keep_freed_memory()
path, overrides, options = json.loads(sys.argv[1])
predictor = Predictor(load_config(path, overrides), **options)
for line in sys.stdin:
    print(json.dumps(predictor.predict(*json.loads(line)).as_dict()), flush=True)
"""


@dataclass(frozen=True)
class Installation:
    """The source tree of one release, and a project that it runs."""

    source_directory: Path
    config_path: Path
    overrides: dict

    def run_command(self, *arguments):
        """Run `epic` with `arguments` on the project, and return its standard output."""
        settings = [f"--set={key}={json.dumps(value)}" for key, value in self.overrides.items()]
        options = [f"--config={self.config_path}", *(settings if arguments[0] != "init" else ())]
        process = self._start_python(_RUN_COMMAND, *arguments, *options)
        output, _ = process.communicate()
        if process.returncode:
            raise RuntimeError(f"`epic {arguments[0]}` exited with status {process.returncode}")
        return output

    def start_predictor(self, **options):
        """Return a function that calls `predict` on one `Predictor(config, **options)`."""
        arguments = json.dumps([str(self.config_path), self.overrides, options])
        process = self._start_python(_SERVE_PREDICTIONS, arguments)

        def predict(video_path, spans):
            print(json.dumps([str(video_path), spans]), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        return predict

    def _start_python(self, code, *arguments):
        paths = (str(self.source_directory / name) for name in _PACKAGE_DIRECTORIES)
        return subprocess.Popen(
            [sys.executable, "-c", code, *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=self.config_path.parent,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        )


@functools.cache
def get_source_directory(temporary_directory, is_baseline):
    """Return this repository or, if `is_baseline`, an export of `BASELINE` from its history."""
    if not is_baseline:
        return _REPOSITORY
    directory = temporary_directory / BASELINE
    if not directory.exists():
        command = ["git", "archive", BASELINE, *_PACKAGE_DIRECTORIES]
        archive = subprocess.run(command, cwd=_REPOSITORY, capture_output=True, check=True).stdout
        with tarfile.open(fileobj=io.BytesIO(archive)) as file:
            file.extractall(directory, filter="data")
    return directory
