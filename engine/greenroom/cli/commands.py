"""Every command and its flags. Each imports its work only when it runs, so that `--help` and mistakes are quick."""

import os
import re
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from greenroom.cli.flags import SettingFlags, with_settings
from greenroom.cli.stdin import end_with_stdin
from greenroom.cli.terminal import progress_bars, show
from greenroom.errors import UserError
from greenroom.gc_pause import gc_paused


def _or_listed(name: str | None) -> str | None:
    """A file or a folder of that name comes first."""
    if not name or not re.fullmatch(r"[\w.+:-]{1,200}", name) or os.path.lexists(name):
        return name
    from greenroom.hub.installed import listed_path

    return listed_path(name)


_IDLE_SECONDS, _MAX_MODELS = 900, 3  # a large model is slow to load again, so this is longer than Ollama waits
_MODEL_HELP = "A GGUF file, a Hugging Face folder, link or OWNER/NAME[:QUANT], or a name of the catalogue or of `list`."
_model_argument = partial(Argument, metavar="MODEL", callback=_or_listed, show_default=False)
ModelName = Annotated[str, _model_argument(help=_MODEL_HELP)]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
OtherPc = Annotated[Path | None, Option(metavar="FILE", help="Plan for another PC, from its probe --json.")]
JsonLines = Annotated[bool, Option("--json", help="Print JSON lines: the progress, then the result.")]
ExitWithStdin = Annotated[bool, Option("--exit-with-stdin", help="End when standard input closes.")]
Temperature = Annotated[float | None, Option(help="0 is greedy. Default: the model's recommendation, or 0.7.")]
Seed = Annotated[int | None, Option(help="Makes sampling repeatable.")]
MaxTokens = Annotated[int | None, Option(min=1, help="The longest reply. Default: until the model stops.")]


def root(
    context: typer.Context,
    version: Annotated[bool, Option("--version", help="Print the version.")] = False,
    *,
    given: SettingFlags,
) -> None:
    """Runs mixture-of-experts models larger than the graphics card.

    With no command it opens the app, or chats in the terminal if there is no display.
    A setting that is not given is the planner's.
    """
    if version:
        from importlib.metadata import version as installed

        show(f"greenroom {installed('greenroom')}")
        raise typer.Exit
    if command := context.invoked_subcommand:
        if given.typed:
            raise UserError(f"Settings go after the command: greenroom {command} ... {' '.join(given.typed)}")
        return
    from greenroom.cli.open_app import open_app

    raise typer.Exit(open_app(None, given))


def demo(*, given: SettingFlags) -> None:
    """Try the app, or the terminal chat, on a small synthetic model. Needs no download."""
    from greenroom.cli.open_app import open_app
    from greenroom.hub.catalogue import DEMO

    raise typer.Exit(open_app(DEMO, given))


def chat(
    model: Annotated[str | None, _model_argument(help=f"{_MODEL_HELP} Default: the starter model.")] = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    seed: Seed = None,
    *,
    given: SettingFlags,
) -> None:
    """Chat in the terminal."""
    with gc_paused():
        from greenroom.cli.chat import run_chat, typed_lines

    run_chat(model, given.overrides, typed_lines(), max_tokens, temperature, seed)


def generate(
    model: ModelName,
    prompt: Annotated[str | None, Option(metavar="TEXT", help="One chat turn.")] = None,
    image: Annotated[
        list[Path] | None, Option(metavar="FILE", help="An image for --prompt to ask about. May be repeated.")
    ] = None,
    prompt_ids: Annotated[str | None, Option(metavar="IDS", help="Raw token ids, as in 5,9,1000..5095.")] = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    seed: Seed = None,
    as_json: Json = False,
    save_logits: Annotated[
        Path | None, Option(metavar="FILE.npy", help="Save float32 logits, a row for each generated token.")
    ] = None,
    *,
    given: SettingFlags,
) -> None:
    """Answer one prompt."""
    with gc_paused():
        from greenroom.cli.generate import run_generate

    run_generate(
        model, given.overrides, prompt, prompt_ids, max_tokens, temperature, seed, as_json, save_logits, image or []
    )


def serve(
    model: Annotated[
        str | None, _model_argument(help=f"{_MODEL_HELP} Default: whichever model a request names.")
    ] = None,
    host: Annotated[
        str, Option(help="The address to listen on. Any but loopback needs a key: see --api-key-stdin.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8080,
    api_key: Annotated[str | None, Option(metavar="KEY", help="Clients must send it as a bearer token.")] = None,
    api_key_stdin: Annotated[bool, Option("--api-key-stdin", help="Read the key from standard input.")] = False,
    allow_origin: Annotated[
        list[str] | None,
        Option(metavar="ORIGIN", help="Let this site's web pages use the server (CORS). May be repeated."),
    ] = None,
    allow_image_host: Annotated[
        list[str] | None,
        Option(
            metavar="HOST", help="Fetch the images that requests name on this host, or with * on any. May be repeated."
        ),
    ] = None,
    exit_with_stdin: ExitWithStdin = False,
    for_chat: Annotated[bool, Option("--for-chat", help="Keep `plan`'s context: make no room for agents.")] = False,
    alias: Annotated[str | None, Option(metavar="NAME", help="What the API calls MODEL.")] = None,
    idle_timeout: Annotated[
        int | None,
        Option(
            min=0,
            max=10**7,
            metavar="SECONDS",
            help=f"Without MODEL: unload a model that is idle for this long. 0 is never. Default: {_IDLE_SECONDS}.",
        ),
    ] = None,
    max_models: Annotated[
        int | None, Option(min=1, help=f"Without MODEL: the most that are loaded together. Default: {_MAX_MODELS}.")
    ] = None,
    front: Annotated[str | None, Option(hidden=True)] = None,
    *,
    given: SettingFlags,
) -> None:
    """Serve the OpenAI, Anthropic and Ollama APIs over HTTP, for one model or for all on this PC."""
    from greenroom.cli.serve import ServerFlags, run_front, run_serve

    flags = ServerFlags(host, port, api_key, api_key_stdin, allow_origin or [], exit_with_stdin, allow_image_host or [])
    if model is None:
        if alias is not None:
            raise UserError("--alias names one model. Give MODEL too, or leave it out.")
        idle_seconds = _IDLE_SECONDS if idle_timeout is None else idle_timeout
        run_front(given.overrides, flags, for_chat, idle_seconds, max_models or _MAX_MODELS)
    elif idle_timeout is None and max_models is None:
        run_serve(model, given.overrides, flags, for_chat, alias, front)
    else:
        raise UserError("A server keeps its MODEL loaded. Leave that out, or --idle-timeout and --max-models.")


def launch(
    agent: Annotated[str, Argument(metavar="AGENT", help="claude, codex or opencode.")],
    arguments: Annotated[list[str] | None, Argument(metavar="[-- ARGUMENTS]", help="For the agent.")] = None,
    model: Annotated[
        str | None, Option(metavar="NAME", help="As `list` shows it. Default: the loaded model, or the only one.")
    ] = None,
    *,
    given: SettingFlags,
) -> None:
    """Run a coding agent on a model of this PC. Starts a server if none is running, and edits no file."""
    from greenroom.cli.launch import run_launch

    raise typer.Exit(run_launch(agent, model, arguments or [], given))


def list_models(as_json: Json = False) -> None:
    """List the models on this PC."""
    from greenroom.cli.models import run_list

    run_list(as_json)


def ps(as_json: Json = False) -> None:
    """List the models that are loaded."""
    from greenroom.cli.models import run_ps

    run_ps(as_json)


def stop(name: Annotated[str, Argument(metavar="NAME", help="As `ps` shows it.")]) -> None:
    """Unload a model, once its requests are answered."""
    from greenroom.cli.models import run_stop

    run_stop(name)


def rm(names: Annotated[list[str], Argument(metavar="NAME...", help="As `list` shows it.")]) -> None:
    """Delete models from Greenroom's own folders. Other programs' files stay."""
    from greenroom.cli.models import run_rm

    run_rm(names)


def probe(
    path: Annotated[
        Path | None, Argument(metavar="[PATH]", help="A model's file, or a folder for models, whose drive is timed.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Describe this PC."""
    from greenroom.cli.probe import run_probe

    run_probe(path, as_json)


def plan(
    model: ModelName,
    hardware: OtherPc = None,
    as_json: Json = False,
    *,
    given: SettingFlags,
) -> None:
    """Show the settings that a model would run with, and why. Reads only its header, here or on the hub."""
    from greenroom.cli.plan import run_plan

    run_plan(model, given.overrides, hardware, as_json)


def recommend(hardware: OtherPc = None, as_json: Json = False) -> None:
    """Show the fastest, a balanced and the smartest model for this PC, with their context and predicted speed."""
    from greenroom.cli.recommend import run_recommend

    run_recommend(hardware, as_json)


def bench(
    model: ModelName,
    prompt_tokens: Annotated[int | None, Option(min=1, help="Default: 4096, or what the context allows.")] = None,
    max_tokens: Annotated[int | None, Option(min=2, help="Default: 256, or what the context allows.")] = None,
    long_tokens: Annotated[
        int | None, Option(min=0, help="A long run's prompt, or 0 for none. Default: up to 128K, in about 25 s.")
    ] = None,
    repeat: Annotated[int, Option(min=1, max=1000, help="Timed runs, each on other ids.")] = 3,
    as_json: Json = False,
    as_lines: Annotated[bool, Option("--json-lines", help="Print JSON lines: the progress, then the result.")] = False,
    exit_with_stdin: ExitWithStdin = False,
    *,
    given: SettingFlags,
) -> None:
    """Measure this PC's speeds, beside the planner's predictions, and print a report to share."""
    if exit_with_stdin:
        end_with_stdin()
    from greenroom.cli.bench import run_bench

    run_bench(model, given.overrides, prompt_tokens, max_tokens, long_tokens, repeat, as_json, as_lines)


def tune(
    model: ModelName, as_json: JsonLines = False, exit_with_stdin: ExitWithStdin = False, *, given: SettingFlags
) -> None:
    """Time alternatives to the plan for a minute or two, and name those that gain more than 3%."""
    if exit_with_stdin:
        end_with_stdin()
    from greenroom.cli.tune import run_tune

    run_tune(model, given.overrides, as_json)


def search(
    words: Annotated[list[str], Argument(metavar="WORDS...", help="Of a model's name. Or OWNER/NAME, or a link.")],
    details: Annotated[int, Option(min=0, help="How many of the repositories get their quantisations rated.")] = 1,
    hardware: Annotated[Path | None, Option(metavar="FILE", help="Rate for another PC, from its probe --json.")] = None,
    as_json: Json = False,
) -> None:
    """Find GGUF models on Hugging Face, with each quantisation's size and speed on this PC. Reads only headers."""
    from greenroom.cli.search import run_search

    run_search(" ".join(words), details, hardware, as_json)


def login() -> None:
    """Save a Hugging Face access token, for gated and private models. It is asked for, or read from standard input."""
    from greenroom.cli.login import run_login

    run_login()


def logout() -> None:
    """Delete the token that `login` saved."""
    from greenroom.cli.login import run_logout

    run_logout()


def pull(
    model: ModelName,
    folder: Annotated[
        Path | None, Option(metavar="DIR", help="Where to keep it. Default: as last time, or the data folder.")
    ] = None,
    as_json: JsonLines = False,
    exit_with_stdin: ExitWithStdin = False,
) -> None:
    """Download a model, or go on downloading it, and convert it if need be. Prints the file's path.

    A published MTP layer or vision projector comes too, also if the model itself is here already.
    """
    if exit_with_stdin:
        end_with_stdin()
    from greenroom.cli.pull import run_pull

    run_pull(model, folder, as_json)


def convert(
    folder: Annotated[Path, Argument(metavar="FOLDER", help="A Hugging Face folder with safetensors.")],
    target: Annotated[
        Path | None, Argument(metavar="FILE.gguf", help="Default: the folder's name, in the current folder.")
    ] = None,
) -> None:
    """Convert safetensors to a GGUF file: Q8_0, or F16 for an embedding model. Prints the file's path."""
    from greenroom.hub.convert import convert_safetensors, usual_type

    target = target or Path(f"{folder.resolve().name}-{usual_type(folder).name}.gguf")
    if target.exists():
        raise UserError(f"{target} already exists. Name another file, or remove that one first.")
    with progress_bars() as progress:
        path = convert_safetensors(folder, target, progress)
    show(str(path))


def doctor(as_json: Json = False) -> None:
    """Check the native library, the driver, torch and the kernels, and say how to mend what is broken."""
    from greenroom.cli.doctor import run_doctor

    raise typer.Exit(run_doctor(as_json))


def runtime(
    cpu: Annotated[bool, Option("--cpu", help="Take the CPU build, which only --backend reference needs.")] = False,
    as_json: JsonLines = False,
    exit_with_stdin: ExitWithStdin = False,
) -> None:
    """After the Windows installer: download the build of torch that an NVIDIA GPU needs."""
    if exit_with_stdin:
        end_with_stdin()
    from greenroom.cli.runtime import run_runtime

    run_runtime(cpu, as_json)


def shortcut(remove: Annotated[bool, Option("--remove", help="Take it out again.")] = False) -> None:
    """On Linux: put Greenroom into the desktop's menu."""
    from greenroom.cli.shortcut import run_shortcut

    run_shortcut(remove)


def build_app() -> typer.Typer:
    app = typer.Typer(
        add_completion=False, pretty_exceptions_enable=False, context_settings={"help_option_names": ["-h", "--help"]}
    )
    app.callback(invoke_without_command=True)(with_settings(root))
    for command in (chat, demo, generate, serve, launch, bench, plan, tune):
        app.command()(with_settings(command))
    app.command("list")(list_models)
    app.command("ls", hidden=True)(list_models)
    for plain in (ps, stop, rm, probe, recommend, search, pull, login, logout, convert, doctor, runtime, shortcut):
        app.command()(plain)
    return app
