"""Servers on real sockets: in this process, where a test can reach the model, or through the command line."""

import http.client
import json
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

import openai
from prometheus_client.parser import text_string_to_metric_families

from infopt.serve.api import server
from infopt.serve.api.app import ServerSettings
from infopt.serve.api.engine_client import LocalClient


class Address:
    def __init__(self, port, key="none"):
        self.port, self.key = port, key
        self.client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=key, max_retries=0, timeout=120)

    def send(self, path, body=None, **headers):
        """Returns the connection, with the response unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(
            "GET" if body is None else "POST", path, data, {"Authorization": f"Bearer {self.key}"} | headers
        )
        return connection

    def ask(self, path, body=None, **headers):
        with closing(self.send(path, body, **headers)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def metric(self, name, **labels):
        samples = (x for family in text_string_to_metric_families(self.ask("/metrics")[1]) for x in family.samples)
        return sum(each.value for each in samples if (each.name, each.labels) == (f"infopt_{name}", labels))


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def served(model, key=None, max_requests=256, cors_origins=()):
    with server.bind("127.0.0.1", 0) as listener, closing(LocalClient(model.engine)) as engine:
        running, address = (
            server.Server(engine, ServerSettings("tiny", key, max_requests, cors_origins)),
            Address(listener.getsockname()[1], key or "none"),
        )
        (thread := threading.Thread(target=running.run, args=([listener],))).start()
        try:
            with address.client:
                yield address
        finally:
            running.should_exit = True
            thread.join()


def command(*words, **options):
    return subprocess.Popen(
        [sys.executable, "-m", "infopt", *map(str, words)], stdout=subprocess.PIPE, text=True, **options
    )


@contextmanager
def served_by_command(*words):
    with command("serve", *words, "--port", 0) as process:
        try:
            url = urlsplit(next(line for line in process.stdout if line.startswith("Serving")).split()[-1])
            assert url.hostname == "127.0.0.1"
            yield process, Address(url.port)
        finally:
            process.terminate()
