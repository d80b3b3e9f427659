"""CARLA's two channels: msgpack-RPC, and one TCP connection per data stream."""

import socket
import struct
import threading
from collections import defaultdict
from contextlib import suppress

import msgpack


class Listener:
    """Serves each loopback connection on a thread of its own."""

    def __init__(self, port, serve):
        self._socket = socket.create_server(("127.0.0.1", port))
        self.port = self._socket.getsockname()[1]
        self._serve = serve
        self._connections = set()
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        for one in (self._socket, *self._connections):
            with suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                connection, _ = self._socket.accept()
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._connections.add(connection)
                threading.Thread(target=self._run, args=[connection], daemon=True).start()

    def _run(self, connection):
        with connection, suppress(OSError):
            self._serve(connection)
        self._connections.discard(connection)


def serve_rpc(connection, call, unanswered_lag_s):
    """`call(method, arguments)` gives the result in its wire form, or None for no answer."""
    requests = msgpack.Unpacker()
    while data := connection.recv(1 << 16):
        requests.feed(data)
        for _, number, method, ((no_reply,), *arguments) in requests:
            if no_reply and unanswered_lag_s:
                threading.Timer(unanswered_lag_s, call, (method, arguments)).start()
                continue
            result = call(method, arguments)
            if not (no_reply or result is None):
                connection.sendall(msgpack.packb([1, number, None, result]))


class Streams:
    def __init__(self):
        self._subscribers = defaultdict(list)
        self._listener = Listener(0, self._subscribe)
        self._sending = threading.Lock()
        self.close = self._listener.close

    def token(self, stream_id):
        return struct.pack("<IHBB16x", stream_id, self._listener.port, 1, 0)

    def is_heard(self, stream_id):
        return bool(self._subscribers[stream_id])

    def send(self, stream_id, index, frame, time_s, pose, payload):
        header = struct.pack("<QQd", index, frame, time_s) + packed_pose(pose)
        message = struct.pack("<I", len(header) + len(payload)) + header + payload
        with self._sending:
            for connection in list(self._subscribers[stream_id]):
                with suppress(OSError):
                    connection.sendall(message)

    def _subscribe(self, connection):
        if len(request := connection.recv(4, socket.MSG_WAITALL)) == 4:
            subscribers = self._subscribers[struct.unpack("<I", request)[0]]
            subscribers.append(connection)
            try:
                connection.recv(1)  # returns when the client leaves
            finally:
                with self._sending:
                    subscribers.remove(connection)


def packed_pose(pose):
    return struct.pack("<6f", *pose[:3], pose.pitch, pose.yaw, pose.roll)
