"""Every link, anchor, repository path, module and flag that the manual names exists."""

import re
from functools import cache
from pathlib import Path

import pytest
import typer
from markdown_it import MarkdownIt

from greenroom.cli.commands import build_app

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
SOURCES = ".ci", ".github", "app", "assets", "benchmarks", "docs", "engine", "installer", "native", "tests"
FOLDERS = tuple(f"{name}/" for name in SOURCES if (ROOT / name).is_dir())  # the sdist has no .github
SOURCE_SUFFIXES = ".py", ".c", ".h", ".cuh", ".sh", ".qss"
FOREIGN_FLAGS = {
    "compute-sanitizer": "--tool --report-api-errors --show-backtrace",
    "docker": "--gpus --ulimit",
    "pip": "--constraint",
    "uv": "--group --universal --python-version --no-annotate",
}
FLAG = r"(?<![\w-])--[a-z][\w-]*"

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


@cache
def tokens(page):
    """The page's blocks, each followed by its inline parts."""
    blocks = MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))
    return [token for block in blocks for token in (block, *(block.children or ()))]


def code_lines(page):
    texts = [token.content for token in tokens(page) if token.type in ("code_inline", "fence")]
    return [line for text in texts for line in text.replace("\\\n", " ").splitlines()]


def anchors(page):
    """As GitHub derives them from the headings."""
    titles = [tokens(page)[at + 1].content for at, token in enumerate(tokens(page)) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    targets = [token.attrGet("href") or token.attrGet("src") for token in tokens(page)]
    return [target for target in targets if target and "://" not in target]


@cache
def command_flags():
    """The flags of each command. Those of the bare `greenroom` are under ""."""
    root = typer.main.get_command(build_app())
    commands = {"": root, **root.commands}
    return {name: {"--help"}.union(*(param.opts for param in command.params)) for name, command in commands.items()}


@cache
def script_flags(*scripts):
    return {flag for script in scripts for flag in re.findall(f'"({FLAG})"', script.read_text(encoding="utf-8"))}


def module_file(name):
    path = ROOT / name.replace(".", "/")
    return path / "__main__.py" if path.is_dir() else path.with_suffix(".py")


def allowed_flags(line):
    """Those of the command on the line. A flag that stands alone may be any program's."""
    commands = command_flags()
    if (match := re.match(r"(?:greenroom|python installer/bootstrap\.py) ([a-z]+)", line)) and match[1] != "test":
        return commands[match[1]]
    ours = set().union(*commands.values())
    if match := re.search(r"-m ((?:benchmarks|tests)\.[\w.]+)", line):
        return ours | script_flags(module_file(match[1]))  # a benchmark passes the engine's flags on
    scripts = ROOT / "tests/conftest.py", *ROOT.glob("benchmarks/**/*.py")
    return ours | script_flags(*scripts) | set(" ".join(FOREIGN_FLAGS.values()).split())


@cache
def repository_paths():
    paths = [path for folder in FOLDERS for path in (ROOT / folder, *(ROOT / folder).rglob("*"))]
    return [f"/{path.relative_to(ROOT).as_posix()}" for path in paths]


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    def leads_somewhere(link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [link for link in links(page) if not leads_somewhere(link)] == []


@each_page
def test_paths_and_modules_exist(page):
    """A path may leave out its leading folders, as `experts/tier.py` does."""
    words = {word for line in code_lines(page) for word in line.split() if re.fullmatch(r"[\w./-]+", word)}
    paths = {word.rstrip("/") for word in words if word.endswith(SOURCE_SUFFIXES) or word.startswith(FOLDERS)}
    lost = [path for path in paths if not any(known.endswith(f"/{path}") for known in repository_paths())]
    modules = [word for word in words - paths if word.startswith(("benchmarks.", "tests."))]
    assert sorted(lost + [module for module in modules if not module_file(module).is_file()]) == []


@each_page
def test_commands_take_the_flags_that_are_shown(page):
    named = {line: set(re.findall(FLAG, line)) for line in code_lines(page) if "--" in line or "greenroom " in line}
    assert [(line, unknown) for line, flags in named.items() if (unknown := flags - allowed_flags(line))] == []


@pytest.mark.parametrize("index", ["README.md", "docs/README.md"])
def test_the_tables_of_contents_list_every_page(index):
    listed = {Path(link.partition("#")[0]).name for link in links(ROOT / index)}
    assert {page.name for page in (ROOT / "docs").glob("*.md")} - listed == {"README.md"}
