"""A web server to run in a guest. It imports little, since emulation makes imports slow.

/name    the guest's host name
/head    the request's head
/chunks  echoes a chunked body, a chunk at a time
/socket  echoes short WebSocket messages
/events  server-sent events without end; /sent says how many, and whether the reader has gone
/kept    answers with the peer's port, then reads the body slowly; /read says how much. It keeps the
         connection, or with ?leave closes it unannounced
"""

import _thread
import binascii
import hashlib
import socket
import sys
import time
from io import BufferedIOBase

WEBSOCKET_GUID = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"


def echo_chunks(peer: socket.socket, stream: BufferedIOBase) -> None:
    peer.sendall(b"HTTP/1.1 200 OK\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n")
    size = -1
    while size:
        size = int(stream.readline(), 16)
        peer.sendall(b"%x\r\n%s" % (size, stream.read(size + 2)))


def echo_messages(peer: socket.socket, stream: BufferedIOBase, head: list[bytes]) -> None:
    key = next(line.split()[1] for line in head if line.lower().startswith(b"sec-websocket-key"))
    accept = binascii.b2a_base64(hashlib.sha1(key + WEBSOCKET_GUID).digest(), newline=False)
    peer.sendall(
        b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
        b"Sec-WebSocket-Accept: %s\r\n\r\n" % accept
    )
    while frame := stream.read(6):
        size, mask = frame[1] & 0x7F, frame[2:]
        payload = bytes(byte ^ mask[i % 4] for i, byte in enumerate(stream.read(size)))
        peer.sendall(bytes([frame[0], size]) + payload)
        if frame[0] & 0x0F == 8:
            return


sent = [0, 0]


def send_events(peer: socket.socket) -> None:
    sent[:] = 0, 0
    peer.sendall(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")
    try:
        while True:
            peer.sendall(b"data: %s\n\n" % (b"x" * 65536))
            sent[0] += 1
    except OSError:
        sent[1] = 1


read = [0]


def answer_early(peer: socket.socket, stream: BufferedIOBase, head: list[bytes]) -> None:
    peer.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\n%5d" % peer.getpeername()[1])
    left = sum(int(line.split()[1]) for line in head if line.startswith(b"Content-Length"))
    while left and (piece := stream.read(min(left, 65536))):
        left, read[0] = left - len(piece), read[0] + len(piece)
        time.sleep(0.01)


def answer(peer: socket.socket) -> None:
    with peer, peer.makefile("rb") as stream:
        while True:
            head = list(iter(lambda: stream.readline().strip(), b""))
            path = head[0].split()[1] if head else b""
            if not path.startswith(b"/kept"):
                break
            answer_early(peer, stream, head)
            if path.endswith(b"?leave"):
                return
        if path == b"/chunks":
            echo_chunks(peer, stream)
        elif path == b"/socket":
            echo_messages(peer, stream, head)
        elif path == b"/events":
            send_events(peer)
        else:
            known = {b"/name": socket.gethostname(), b"/sent": str(sent), b"/read": str(read[0])}
            body = known[path].encode() if path in known else b"\n".join(head)
            peer.sendall(
                b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%s"
                % (len(body), body)
            )


if __name__ == "__main__":
    listener = socket.create_server((sys.argv[1], int(sys.argv[2])))
    while True:
        _thread.start_new_thread(answer, (listener.accept()[0],))
