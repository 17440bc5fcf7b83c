"""Clients that stall, on real sockets to a server whose limits are set low."""

import http.client
import json
import logging
import socket
from contextlib import ExitStack, closing, suppress

import pytest

from infopt.serve.api import connections
from tests.serve.api.servers import served, wait_until

HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: here\r\n"
HALVES = {
    "headers": HEAD + b"X-Note: ",
    "body": HEAD + b"Content-Length: 999999\r\n\r\n{",
    "chunks": HEAD + b"Transfer-Encoding: chunked\r\n\r\n1\r\n{\r\n",
}
SOUND = {"prompt": "Hi", "max_tokens": 2}


@pytest.fixture
def stall():
    """Opens a connection, and sends it some bytes and no more."""
    with ExitStack() as stack:

        def connect(api, data):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", api.port), timeout=60))
            connection.sendall(data)
            return connection

        yield connect


def last_words(connection):
    """What the server sent before it hung up."""
    received = b""
    with suppress(ConnectionResetError):
        while piece := connection.recv(2**16):
            received += piece
    return received


def is_open(connection):
    connection.setblocking(False)
    try:
        connection.recv(1)
    except BlockingIOError:
        return True
    except ConnectionResetError:
        pass
    return False


@pytest.mark.parametrize("half", HALVES)
def test_a_request_that_does_not_arrive_in_time_gets_408(model, stall, monkeypatch, caplog, half):
    monkeypatch.setattr(connections, "REQUEST_SECONDS", 0.1)
    with caplog.at_level(logging.INFO, "infopt.requests"), served(model) as api:
        head, _, body = last_words(stall(api, HALVES[half])).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 408") and json.loads(body)["error"]["code"] == "request_timeout"
    assert ("POST /v1/completions 408" in caplog.text) == (half != "headers") and "failed" not in caplog.text


def test_a_trickle_does_not_put_off_the_deadline(model, stall, monkeypatch):
    monkeypatch.setattr(connections, "REQUEST_SECONDS", 0.3)
    with served(model) as api, pytest.raises(ConnectionError):
        connection = stall(api, HALVES["body"])
        wait_until(lambda: connection.sendall(b" "))


def test_the_deadline_spares_a_slow_answer_and_a_kept_connection(model, stall, monkeypatch):
    monkeypatch.setattr(connections, "REQUEST_SECONDS", 0.5)
    with served(model) as api, closing(http.client.HTTPConnection("127.0.0.1", api.port)) as kept:
        step = model.engine.executor.step
        monkeypatch.setattr(model.engine.executor, "step", lambda *x: last_words(stall(api, HEAD)) and step(*x))
        for _ in range(2):
            kept.request("POST", "/v1/completions", json.dumps(SOUND | {"max_tokens": 1}))
            assert json.load(kept.getresponse())["choices"]
            last_words(stall(api, HEAD))


def test_a_connection_that_says_nothing_is_closed(model, stall, monkeypatch):
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0.1)
    with served(model) as api:
        assert last_words(stall(api, b"")) == b""


@pytest.mark.parametrize(
    ("limit", "value", "data"),
    [
        ("MAX_WAITING", 4, b""),
        ("MAX_WAITING", 4, HALVES["headers"]),
        ("MAX_WAITING_BYTES", 4500, HALVES["body"] + b" " * 1000),
    ],
    ids=["silent", "headers", "bodies"],
)
def test_past_a_limit_the_oldest_are_dropped_and_others_are_served(model, stall, monkeypatch, limit, value, data):
    monkeypatch.setattr(connections, limit, value)
    with served(model) as api:
        stalled = []
        for _ in range(10):
            stalled.append(stall(api, data))
            assert api.ask("/v1/completions", SOUND)[0] == 200
        held = list(map(is_open, stalled))
        assert not any(held[:6]) and all(held[-2:])
        for connection in stalled:
            connection.close()


def test_endless_headers_are_refused(model, stall):
    with served(model) as api:
        connection = stall(api, HALVES["headers"] + b"a" * connections.MAX_HEADER_BYTES)
        assert last_words(connection).startswith(b"HTTP/1.1 400")
