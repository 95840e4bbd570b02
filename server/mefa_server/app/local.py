"""The server behind `Client.local`: `python -m mefa_server.app.local STORE SOCKET`.

It reads its token from standard input, prints "ready", and stops when standard input closes.
"""

import os
import signal
import sys
import threading
from pathlib import Path

from mefa_server.app.settings import Settings, configure_process


def main() -> None:
    """Serve the store and the socket that the command line names."""
    configure_process()
    from mefa_server.app.server import serve
    from mefa_server.faults import format_operator_message
    from mefa_server.storage.store import Store, StoreLocation

    def on_ready(store: Store, address: str) -> None:
        threading.Thread(target=_terminate_on_stdin_close, daemon=True).start()
        print("ready", flush=True)

    directory, address = sys.argv[1:]
    settings = Settings(location=StoreLocation(Path(directory)), listen=address, log_level="error")
    try:
        serve(settings, on_ready, local_token=sys.stdin.readline().strip())
    except ModuleNotFoundError:
        raise  # The client reports which package to install.
    except Exception as error:
        sys.exit(format_operator_message(error))
    os._exit(0)  # Skip the slow interpreter shutdown, because the client is waiting.


def _terminate_on_stdin_close() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    main()
