"""A TCP relay on loopback, behind which a database can go away or hang."""

import socket
import threading
from contextlib import suppress


class Relay:
    def __init__(self, host, port):
        self._target = (host, port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._sockets, self._is_cut = [], False
        self._flowing = threading.Event()
        self._flowing.set()
        # The server gets the next message that holds these bytes, and the client never hears back.
        self.cut_after = None
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self._is_cut = True
        for one in list(self._sockets):
            _shut(one)

    def hang(self):
        self._flowing.clear()

    def restore(self):
        self._is_cut = False
        self._flowing.set()

    def close(self):
        self.cut()
        self._flowing.set()
        _shut(self._listener)
        for one in (self._listener, *self._sockets):
            one.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                if self._is_cut:
                    client.close()
                    continue
                server = socket.create_connection(self._target)
                self._sockets += [client, server]
                for ends in ((client, server), (server, client)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                self._flowing.wait()
                if self.cut_after and self.cut_after in data:
                    self.cut_after = None
                    _shut(source)
                sink.sendall(data)
        _shut(sink)


def _shut(one):
    with suppress(OSError):
        one.shutdown(socket.SHUT_RDWR)
