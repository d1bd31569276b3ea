"""Runs Greenroom as a user does, and lists the names that it shows: commands, flags, JSON fields and metrics.

`python -m tests.released.interface > FOLDER/interface.json` records those of the installed Greenroom for a release.
It imports only the entry point, so it runs on any commit.
"""

import json
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import typer

from greenroom.cli import main
from tests.support.commands import greenroom, server_process

STORED = Path(__file__).parent / "541669e"
MODEL = STORED / "tiny-Q8_0.gguf"
SMALL = "--device", "cpu", "--max-context", 128, "--expert-cache", 4
UNPLANNED = "backend cuda_graphs cuda_pdl adapt_decay foresight_ahead verify short_read kv spec_min_p"
"""The settings whose default is the same on every PC."""

GETS = "/health", "/stats", "/stats/experts", "/v1/models", "/v1/models/any"
_TURN = {"model": "any", "messages": [{"role": "user", "content": "Hi"}]}
_SHORT = {"model": "any", "temperature": 0, "max_tokens": 8}
POSTS = {
    "/v1/chat/completions": _TURN | _SHORT,
    "/v1/completions": {"prompt": "Hi"} | _SHORT,
    "/v1/responses": {"model": "any", "input": "Hi", "temperature": 0, "max_output_tokens": 16},
    "/v1/messages": _TURN | _SHORT,
}


def fields(value, path=""):
    """The path of every field, as in `data[].id`."""
    if isinstance(value, list):
        return {field for item in value for field in fields(item, f"{path}[]")}
    if isinstance(value, dict):
        paths = {f"{path}.{key}".removeprefix("."): item for key, item in value.items()}
        return set(paths).union(*(fields(item, inner) for inner, item in paths.items()))
    return set()


def flags():
    """Each command's arguments in their order, and its flags with their defaults and the words that they take."""
    with patch.object(typer.Typer, "__call__", autospec=True) as call, patch.multiple(sys, stdin=None, stdout=None):
        main()
    root, found = typer.main.get_command(call.call_args.args[0]), {}
    for name, command in {"": root, **root.commands}.items():
        names = found[f"greenroom {name}".strip()] = set(root.context_settings["help_option_names"])
        for place, parameter in enumerate(command.params, 1):
            default = "required" if parameter.required else json.dumps(parameter.default)
            if parameter.param_type_name == "argument":
                names.add(f"argument {place} = {default}")
                continue
            names |= {f"{flag}{'' if parameter.is_flag else ' VALUE'} = {default}" for flag in parameter.opts}
            if name == "serve":  # every command takes the same settings
                names |= {f"{parameter.opts[0]} {w}" for w in (parameter.metavar or "").split("|") if w.islower()}
    return found


def outputs(env):
    """The fields of each `--json`. A command that prints several lines gives its progress first."""
    lines = {
        "probe": [],
        "plan": [MODEL, "--hardware", STORED / "5070-12gb.json"],
        "generate": [MODEL, *SMALL, "--prompt-ids", "5,9,20..30", "--max-tokens", 4],
        "bench": [MODEL, *SMALL, "--prompt-tokens", 8, "--max-tokens", 4, "--repeat", 1],
        "tune": [MODEL, *SMALL],
        "pull": [MODEL],
        "doctor": [],
    }
    found = {}
    for command, arguments in lines.items():
        result = greenroom(command, *arguments, "--json", env=env)
        assert result.returncode in ((0, 1) if command == "doctor" else (0,)), result.stderr
        texts = result.stdout.splitlines() if command in ("tune", "pull") else [result.stdout]
        *progress, last = map(json.loads, texts)
        found[f"{command} --json"] = fields(last)
        if command == "tune":
            found["progress lines"] = fields(progress)
            found["tune --json"] = set(last)  # what it tries depends on the CPU
        if command == "plan":
            defaults = last["settings"].keys() & UNPLANNED.split()
            found["default settings"] = {f"{name} = {json.dumps(last['settings'][name])}" for name in defaults}
    return found


def routes(env):
    found = {}
    with server_process(MODEL, *SMALL, env=env) as client:

        def text(path, body=None, status=200):
            with closing(client.send(path, body)) as connection:
                response = connection.getresponse()
                assert response.status == status, path
                return response.read().decode()

        for path, body in POSTS.items():
            found[f"POST {path}"] = fields(json.loads(text(path, body)))
            found[f"POST {path}, refused"] = fields(json.loads(text(path, {}, 400)))
            stream = text(path, body | {"stream": True})
            events = [json.loads(data) for data in re.findall("^data: ({.*)", stream, re.MULTILINE)]
            found[f"POST {path}, streamed"] = fields(events) | set(re.findall(r"^event: \S+", stream, re.MULTILINE))
        found["POST /v1/messages/count_tokens"] = fields(json.loads(text("/v1/messages/count_tokens", _TURN)))
        found |= {f"GET {path}": fields(json.loads(text(path))) for path in GETS}
        metrics = text("/metrics")
        found["GET /metrics"] = set(re.findall("^# TYPE (.*)", metrics, re.MULTILINE))
        for name, labels in re.findall(r"^(\w+){(.*)}", metrics, re.MULTILINE):
            found["GET /metrics"] |= {f"{name}{{{label}}}" for label in re.findall(r'(\w+)="', labels)}
    return found


def interface(home):
    """Any GPU is hidden, so that every PC gives the same names."""
    env = os.environ | {"GREENROOM_HOME": str(home), "CUDA_VISIBLE_DEVICES": "-1"}
    found = flags()
    with ThreadPoolExecutor() as threads:
        served = threads.submit(routes, env)
        return found | outputs(env) | served.result()


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        rows = [f"{json.dumps(part)}: {json.dumps(sorted(names))}" for part, names in interface(folder).items()]
    print("{\n" + ",\n".join(rows) + "\n}")
