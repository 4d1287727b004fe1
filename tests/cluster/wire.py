"""Certificates for tests, and two ways to record traffic: a relay, and a capture."""

import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self


class Authority:
    """A new certificate authority, whose files lie in `folder`."""

    def __init__(self, folder: Path, name: str = "authority") -> None:
        self._folder = folder
        self.certificate = folder / f"{name}.pem"
        self._key = folder / f"{name}.key"
        self._request(name, self._key, "-x509", "-days", "2", "-out", self.certificate)

    def flags(self, name: str, ip: str = "127.0.0.1", days: int = 2) -> list[str | Path]:
        """Signs a certificate for `ip`, and returns the flags that use it."""
        key, request, signed = (self._folder / f"{name}.{end}" for end in ("key", "csr", "pem"))
        self._request(name, key, "-addext", f"subjectAltName=IP:{ip}", "-out", request)
        signer: list[str | Path] = ["-CA", self.certificate, "-CAkey", self._key]
        terms = ["-copy_extensions", "copy", "-days", str(days)]
        openssl("x509", "-req", "-in", request, *signer, *terms, "-out", signed)
        return ["--tls-ca", self.certificate, "--tls-cert", signed, "--tls-key", key]

    @staticmethod
    def _request(name: str, key: Path, *words: str | Path) -> None:
        new_key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes"]
        openssl("req", *new_key, "-keyout", key, "-subj", f"/CN={name}", *words)


def openssl(*words: str | Path) -> None:
    subprocess.run(["openssl", *words], check=True, capture_output=True)


class Capture:
    """Inside a `with` block, records the IPv4 packets of the namespace that `enter` enters."""

    _RECORD = """
import socket, sys
tap = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(3))
tap.setsockopt(socket.SOL_SOCKET, 33, 1 << 26)  # SO_RCVBUFFORCE
out = open(sys.argv[1], "wb", buffering=0)
print(flush=True)
while packet := tap.recv(1 << 17):
    out.write(len(packet).to_bytes(4, "big") + packet)
"""

    def __init__(self, enter: Sequence[str], path: Path) -> None:
        self._command = [*enter, sys.executable, "-c", self._RECORD, str(path)]
        self._path = path

    def __enter__(self) -> Self:
        self._process = subprocess.Popen(self._command, stdout=subprocess.PIPE)
        assert self._process.stdout and self._process.stdout.readline()
        return self

    def __exit__(self, *_: object) -> None:
        with self._process:
            self._process.kill()

    def streams(self, ports: Collection[int] | None = None) -> list[bytes]:
        """What went each way of each TCP connection, or of those to one of `ports`."""
        raw = memoryview(self._path.read_bytes())
        found: dict[tuple[bytes, int, int], bytearray] = {}
        while len(raw) > 4:
            size = int.from_bytes(raw[:4], "big")
            packet, raw = raw[4 : 4 + size], raw[4 + size :]
            if len(packet) < 40 or packet[0] != 0x45 or packet[9] != socket.IPPROTO_TCP:
                continue
            source, target = struct.unpack_from(">HH", packet, 20)
            if ports is None or source in ports or target in ports:
                key = (bytes(packet[12:20]), source, target)
                found.setdefault(key, bytearray()).extend(packet[20 + 4 * (packet[32] >> 4) :])
        return [bytes(stream) for stream in found.values() if stream]


class Relay:
    """Inside a `with` block, passes each connection to `address` on to `target`.

    `streams` has the bytes of each direction of each connection.
    """

    def __init__(self, target: str) -> None:
        host, _, port = target.rpartition(":")
        self._target = (host, int(port))
        self.streams: list[bytearray] = []

    def __enter__(self) -> Self:
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._listener, suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        with client, suppress(OSError), socket.create_connection(self._target) as server:
            back = threading.Thread(target=self._copy, args=[server, client], daemon=True)
            back.start()
            self._copy(client, server)
            back.join()

    def _copy(self, source: socket.socket, sink: socket.socket) -> None:
        seen = bytearray()
        self.streams.append(seen)
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                seen += data
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
