"""Imports go one way: from each layer to those below it, and never in a circle."""

import ast
import functools
import graphlib
from importlib.util import resolve_name

import pytest

from tests.support import ROOT, output_of

LINKED = "dispatch", "cute_kernels", "triton_kernels"  # installed inside `hybrid`
# Top first. Those on one line know nothing of each other. A module belongs to its longest prefix.
LAYERS = (
    "hybrid.cli hybrid.__main__",
    "hybrid",
    "hybrid.models",
    "hybrid.nn",
    "hybrid.layers",
    "hybrid.functional",
    "hybrid.quant",
    "hybrid.dropin",
    "hybrid.ops",
    "hybrid.dispatch.self_check",
    "hybrid.dispatch.runtime",
    "hybrid.dispatch.planning",
    "hybrid.dispatch.backends",
    "hybrid.dispatch.compiler",
    "hybrid.dispatch.problem",
    "hybrid.dispatch",
    "hybrid.cute_kernels hybrid.triton_kernels",
)
DEPTHS = {layer: depth for depth, line in enumerate(LAYERS) for layer in line.split()}
# Each importer, and what it may import although that is not below it.
EXCEPTIONS = {
    ("hybrid.__main__", "hybrid.cli"),
    # The self-check runs in a process of its own. The adapter only asks for its verdicts.
    ("hybrid.dispatch.backends.blackwell.adapter", "hybrid.dispatch.self_check"),
}


@functools.cache
def sources():
    """Each module's file, by the name under which it is installed."""
    found = {}
    for top in "hybrid", *LINKED:
        for path in (path for path in (ROOT / top).rglob("*.py") if path.resolve() == path):
            name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
            found[name if top == "hybrid" else f"hybrid.{name}"] = path
    return found


def imported(source, package):
    """The project's modules that some source imports, in functions and for type checkers too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            members = (f"{module}.{alias.name}" for alias in node.names)
            names = [name if name in sources() else module for name in members]
        else:
            continue
        ours = "hybrid", *LINKED, "bench", "examples", "tests"
        yield from (name for name in names if name.partition(".")[0] in ours)


@functools.cache
def imports():
    graph = {}
    for name, path in sources().items():
        package = name if path.stem == "__init__" else name.rpartition(".")[0]
        graph[name] = {
            x for x in imported(path.read_text(), package) if (name, x) not in EXCEPTIONS
        }
    return graph


def goes_down(importer, module):
    upper, lower = (
        max((layer for layer in DEPTHS if f"{name}.".startswith(f"{layer}.")), key=len, default="")
        for name in (importer, module)
    )
    return upper == lower or DEPTHS[upper] < DEPTHS.get(lower, -1)


def test_each_layer_imports_only_those_below_it():
    pairs = [(name, module) for name, modules in imports().items() for module in modules]
    assert len(pairs) > len(sources())
    assert [pair for pair in pairs if not goes_down(*pair)] == []


def test_no_modules_import_each_other():
    graphlib.TopologicalSorter(imports()).prepare()


@pytest.mark.parametrize(
    ("importer", "source"),
    [
        ("cute_kernels.sm90.config", "from ...dispatch.problem.arch import Arch"),
        ("cute_kernels.sm90.config", "def f():\n    from ... import triton_kernels"),
        ("cute_kernels.sm90.config", "import triton_kernels.gemm"),
        ("dispatch.problem.plan", "if TYPE_CHECKING:\n    from ..planning import tuning"),
        ("dispatch.health", "from .problem import Problem"),
        ("ops.gemm", "from .. import matmul"),
        ("ops.gemm", "import hybrid"),
    ],
)
def test_every_form_of_upward_import_is_seen(importer, source):
    (module,) = imported(source, f"hybrid.{importer}".rpartition(".")[0])
    assert not goes_down(f"hybrid.{importer}", module)


def test_importing_and_explaining_load_no_compiler_and_leave_cuda_alone():
    code = """
        import sys, torch, hybrid
        a = torch.empty(64, 64, dtype=torch.bfloat16, device="meta")
        backend = hybrid.explain(a, a, arch="sm_90").backend
        hybrid.convert(torch.nn.Linear(2, 2))
        loaded = {"cutlass", "transformers", "typer"} & set(sys.modules)
        print(backend, torch.cuda.is_initialized(), sorted(loaded))
    """
    assert output_of(code) == "cute False []\n"
