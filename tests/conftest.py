import ctypes
import functools
import http.server
import os
import platform
import threading
from pathlib import Path

import pytest
from hypothesis import settings

from epic_common.models.downloads import limit_hub_timeouts
from helpers.projects import make_project
from helpers.scores import LabelledProject

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
limit_hub_timeouts()  # The tests' reference implementations call transformers directly.

MAX_PROCESS_BYTES = 4 * 10**9
M_MMAP_MAX = -4


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("requires a GPU")


@pytest.fixture(autouse=True)
def limit_memory(request):
    """Fail a test whose peak resident memory exceeds MAX_PROCESS_BYTES. Requires glibc."""
    if platform.libc_ver()[0] != "glibc" or request.node.get_closest_marker("cuda"):
        yield
        return
    # Undo `keep_freed_memory`, which any command that ran in this process has called.
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_MAX, 65536)
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Reset VmHWM.
    yield
    peak_kilobytes = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    assert 1024 * int(peak_kilobytes) < MAX_PROCESS_BYTES


@pytest.fixture(scope="module")
def narrow_resnet18():
    """Reduce `resnet18` to an eighth of its channels, in this process and in subprocesses.

    On tiny clips, hashing and saving the full network's weights takes most of a run's time.
    """
    from epic_train.models.backbones import BACKBONES
    from helpers.narrow import sitecustomize

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(BACKBONES, "resnet18", sitecustomize.NARROW_RESNET18)
        patch.setenv("PYTHONPATH", str(Path(sitecustomize.__file__).parent), prepend=os.pathsep)
        yield


@pytest.fixture
def full_resnet18(monkeypatch):
    """Undo `narrow_resnet18` for a test that requires published weights, or the full capacity."""
    from epic_train.models.backbones import BACKBONES, resnet

    constructor = functools.partial(resnet.ResNet3d, resnet.LAYOUTS["resnet18"])
    monkeypatch.setitem(BACKBONES, "resnet18", constructor)


@pytest.fixture(scope="module")
def brief_timeline_training():
    """Train each temporal network for ten updates. test_timelines.py tests their accuracy."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("epic_train.timeline.network._UPDATES", (10, 10))
        yield


@pytest.fixture(scope="session")
def shared():
    """Directory of EPIC-KITCHENS annotations and clips, which the project cannot redistribute."""
    directory = Path(os.environ.get("EPIC_TEST_DATA", Path(__file__).parents[2] / "shared"))
    if not (directory / "epic").is_dir():
        pytest.skip("requires EPIC-KITCHENS data: set EPIC_TEST_DATA")
    return directory


@pytest.fixture(scope="session")
def extracted_master(tmp_path_factory):
    """The project that `extracted` copies. Tests must not modify it."""
    from epic_extract.job import extract_detections

    project = make_project(tmp_path_factory.mktemp("extracted"))
    extract_detections(project.config()).raise_if_failed()
    return project


@pytest.fixture(scope="session")
def stacked_master(tmp_path_factory):
    """The project that `stacked` copies. Tests must not modify it."""
    from epic_extract.job import extract_embeddings
    from helpers.stacks import make_stack_project

    project = make_stack_project(tmp_path_factory.mktemp("stacked"))
    extract_embeddings(project.config()).raise_if_failed()
    return project


@pytest.fixture
def stacked(stacked_master, tmp_path):
    """The `own-data` preset with tiny encoders, on nine videos, after extraction."""
    return stacked_master.copy(tmp_path / "project")


@pytest.fixture
def project(tmp_path):
    """A project with three tiny videos, their labels, a tiny detector and a config."""
    return make_project(tmp_path / "project")


@pytest.fixture
def extracted(extracted_master, tmp_path):
    """A copy of `project` after extraction."""
    return extracted_master.copy(tmp_path / "project")


@pytest.fixture
def server(tmp_path, monkeypatch):
    """The URL of a loopback server for `tmp_path`, with an empty download cache."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as http_server:
        threading.Thread(target=http_server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{http_server.server_port}"
        http_server.shutdown()


@pytest.fixture
def data(tmp_path):
    """A `LabelledProject` in `tmp_path`."""
    return LabelledProject(tmp_path)
