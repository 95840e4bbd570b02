"""A loopback TCP proxy that can delay or drop connections."""

import socket
import threading
import time
from contextlib import suppress


class Relay:
    def __init__(self, host, port, delay=0):
        self._target, self._delay = (host, int(port)), delay
        self._listener, self._open_sockets = socket.create_server(("127.0.0.1", 0)), set()
        self.port, self.is_cut = self._listener.getsockname()[1], False
        _start_thread(self._accept)

    def cut(self):
        """Close the open connections, and drop new ones until `is_cut` is set to False."""
        self.is_cut = True
        _shut_down(*self._open_sockets.copy())

    def _accept(self):
        while True:
            _start_thread(self._connect, self._listener.accept()[0])

    def _connect(self, client_socket):
        time.sleep(self._delay)
        with (
            client_socket,
            suppress(OSError),
            socket.create_connection(self._target) as server_socket,
        ):
            if not self.is_cut:
                self._open_sockets.add(client_socket)
                _start_thread(_pipe, server_socket, client_socket)
                _pipe(client_socket, server_socket)
                self._open_sockets.discard(client_socket)


def _pipe(source, target):
    with suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(2**16):
            target.sendall(data)
    _shut_down(source, target)


def _shut_down(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)


def _start_thread(work, *arguments):
    threading.Thread(target=work, args=arguments, daemon=True).start()
