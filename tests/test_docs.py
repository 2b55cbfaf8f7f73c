"""The manual's examples run, and what its pages point to exists."""

import functools
import re
import shlex
from pathlib import Path

import pytest
import torch
import typer

import hybrid
from hybrid.cli import app
from tests.hybrid.pytorch import through
from tests.support import DEVICE, HAS_GPU, ROOT, allowing_tf32, runs_triton

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FOLDERS = "hybrid", "dispatch", "cute_kernels", "triton_kernels", "tests", "bench", "examples"
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)


def each_page(holding="", marks=()):
    pages = [pytest.param(page, marks=marks) for page in PAGES if holding in page.read_text()]
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def blocks_of(page, language):
    """Each has blank lines in front, so that a traceback gives the page's own line numbers."""
    text = page.read_text()
    found = (block for block in BLOCK.finditer(text) if block[1] == language)
    return ["\n" * text.count("\n", 0, block.start(2)) + block[2] for block in found]


def prose_of(page):
    return BLOCK.sub("", page.read_text())


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@functools.cache
def source_paths():
    paths = [path for folder in (*FOLDERS, ".ci") for path in (ROOT / folder).rglob("*")]
    return [path.relative_to(ROOT) for path in paths] + [Path(folder) for folder in FOLDERS]


@each_page(holding="```python", marks=runs_triton)
def test_python_examples_run(page, monkeypatch):
    """A page's blocks share one namespace. Without a GPU, Triton's interpreter multiplies."""
    if not HAS_GPU:  # Inductor would compile C++, which is slow
        monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    namespace, blocks = {"__name__": "example"}, blocks_of(page, "python")
    assert blocks
    try:
        with through("direct"), allowing_tf32(False):
            for block in blocks:
                exec(compile(block.replace('"cuda"', f'"{DEVICE}"'), page, "exec"), namespace)
    finally:
        hybrid.disable()


@each_page(holding="\nhybrid ")
def test_commands_are_accepted(page):
    """`explain` is run. The others need a GPU, a file or minutes, and are only parsed."""
    commands = typer.main.get_command(app).commands
    for line in re.findall(r"^hybrid (.*)", "".join(blocks_of(page, "sh")), re.M):
        name, *arguments = shlex.split(line, comments=True)
        context = commands[name].make_context(name, arguments)
        if name == "explain":
            commands[name].invoke(context)


@each_page()
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https://)([^)]+)\)", prose_of(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


@each_page()
def test_named_files_exist(page):
    """A page may name a file by the end of its path."""
    names = re.findall(r"`([\w.*]+/[\w./*]*|[\w*]+\.py)`", prose_of(page))
    modules = re.findall(r"python -m (\w+\.[\w.]+)", page.read_text())
    paths = (module.replace(".", "/") for module in modules)
    names += [f"{path}/__main__.py" if (ROOT / path).is_dir() else f"{path}.py" for path in paths]
    assert [name for name in names if not any(path.match(name) for path in source_paths())] == []
