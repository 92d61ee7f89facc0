"""A loopback server that mocks the Hugging Face Hub."""

import hashlib
import http.server
import io
import threading
from contextlib import contextmanager
from urllib.parse import unquote

COMMIT = "a" * 40


@contextmanager
def serve_repository(repository, directory, truncated_names=()):
    """Serve `directory` as `repository`, and yield the endpoint's URL.

    The connection closes early for each file whose name is in `truncated_names`.
    """

    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            _, _, subpath = unquote(self.path).partition(f"/{repository}/resolve/")
            path = directory / subpath.partition("/")[2]
            is_served = bool(subpath) and path.is_file()
            content = path.read_bytes() if is_served else b""
            self.send_response(200 if is_served else 404)
            if subpath:
                self.send_header("X-Repo-Commit", COMMIT)
            if subpath and not is_served:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return io.BytesIO(b"" if path.name in truncated_names else content)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
