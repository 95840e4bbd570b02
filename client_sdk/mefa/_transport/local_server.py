"""Runs the real server as a child process, on a private Unix socket."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import weakref
from pathlib import Path

from mefa._common.cancellation import OperationCancelled, call_on_cancel, raise_if_cancelled
from mefa.errors import RefusedError, UnavailableError

_TOKEN_BYTES = 32
_STOP_TIMEOUT_SECONDS = 20  # for the server to end its jobs and close its store before SIGKILL


class LocalServer:
    """A server subprocess that starts on construction, and ends on `stop` or with this process."""

    def __init__(self, store: Path) -> None:
        self.token = secrets.token_hex(_TOKEN_BYTES)
        # Socket paths are limited to about 100 bytes, which TMPDIR alone can exceed.
        try:
            self._directory = Path(tempfile.mkdtemp(prefix="mefa-", dir="/tmp"))
        except OSError as error:
            raise RefusedError(
                f"The local server cannot create a directory in /tmp: {error}"
            ) from None
        self.address = f"unix:{self._directory}/socket"
        with (self._directory / "log").open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "mefa_server.app.local", str(store), self.address],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
                start_new_session=True,  # Ctrl-C in a notebook must not stop it
            )
        self.stop = weakref.finalize(
            self, _stop_server, self._process, self._directory, os.getpid()
        )
        assert self._process.stdin
        self._process.stdin.write(f"{self.token}\n".encode())

    def wait_until_ready(self) -> None:
        """Block until the server is serving.

        Raises:
            UnavailableError: The server's dependencies are not installed.
            RefusedError: The server exited for any other reason.
        """
        assert self._process.stdout
        try:
            with call_on_cancel(self._process.terminate):
                first_line = self._process.stdout.readline()
            raise_if_cancelled()
        except OperationCancelled:
            self.stop()
            raise
        if first_line.strip() == b"ready":
            return
        self._process.wait()
        cause = "".join((self._directory / "log").read_text().strip().splitlines()[-1:])
        self.stop()
        if "ModuleNotFoundError" in cause:
            raise UnavailableError(f"A local store needs `pip install 'mefa[server]'`. ({cause})")
        raise RefusedError(f"The local server did not start: {cause}")


def _stop_server(process: subprocess.Popen[bytes], directory: Path, owner_pid: int) -> None:
    if os.getpid() != owner_pid:  # a forked child inherits its parent's finalizers
        return
    process.terminate()
    try:
        process.communicate(timeout=_STOP_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
    shutil.rmtree(directory, ignore_errors=True)
