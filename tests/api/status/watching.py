"""The status, as the page and `feedline top` get it."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tests.commands.test_commands import feedline_command
from tests.processes import eventually, get


def top(*arguments):
    return json.loads(feedline_command("top", *arguments, "--json").stdout)


def route(server, path):
    status, text = get(server.http_url + path)
    assert status == 200, text
    return json.loads(text)


def status_once(server, condition):
    """The first status of whose first pipeline the condition holds."""
    seen = []

    def holds():
        time.sleep(0.1)
        seen[:] = [route(server, "/status.json")]
        return condition(seen[0]["pipelines"][0])

    eventually(holds, 60)
    return seen[0]


def has_reported(seconds):
    return lambda pipeline: any(trainer["seconds"] >= seconds for trainer in pipeline["trainers"])


@contextmanager
def training(client, step_seconds, name=None, **options):
    """Gives the stream of a trainer that runs meanwhile."""
    stop = threading.Event()

    def train():
        for _ in stream:
            if stop.wait(step_seconds):
                return

    with client.stream(name, batch_size=4, epochs=None, **options) as stream, ThreadPoolExecutor() as pool:
        trainer = pool.submit(train)
        try:
            yield stream
        finally:
            stop.set()
        trainer.result()
