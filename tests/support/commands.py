"""The `greenroom` command as a real process, and a plain HTTP client for its server."""

import http.client
import json
import os
import subprocess
import sys
import time
from contextlib import closing, contextmanager

PATIENCE = 600  # seconds; a first run on a GPU compiles the kernels


def command_line(*arguments):
    return [sys.executable, "-m", "greenroom", *map(str, arguments)]


def headless(**variables):
    kept = {name: value for name, value in os.environ.items() if "DISPLAY" not in name and name != "QT_QPA_PLATFORM"}
    return {**kept, **variables}


def greenroom(*arguments, stdin="", env=None):
    return subprocess.run(
        command_line(*arguments), input=stdin, capture_output=True, encoding="utf-8", env=env, timeout=PATIENCE
    )


def greenroom_json(*arguments, env=None):
    result = greenroom(*arguments, "--json", env=env)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Client:
    def __init__(self, url):
        self.url = url
        self.port = int(url.rpartition(":")[2])

    def send(self, path, body=None, headers=None):
        """The open connection, with the answer still unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        connection.request("GET" if body is None else "POST", path, data, headers or {})
        return connection

    def ask(self, path, body=None, headers=None):
        """The status and the JSON."""
        with closing(self.send(path, body, headers)) as connection:
            response = connection.getresponse()
            return response.status, json.load(response)

    def stats(self):
        return self.ask("/stats")[1]


@contextmanager
def server_process(model, *flags, env=None):
    """A client of a server that is ready. Afterwards the server must end cleanly when its stdin closes."""
    line = command_line("serve", *filter(None, [model]), "--port", 0, "--exit-with-stdin", *flags)
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env) as process:
        try:
            client = Client(process.stdout.readline().removeprefix("Listening on ").strip())
            wait_until(lambda: client.ask("/health")[0] == 200)
            yield client
            process.stdin.close()
            assert process.wait(PATIENCE) == 0
        finally:
            process.kill()
