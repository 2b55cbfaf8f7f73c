"""Imports go one way: hybrid -> dispatch -> the kernel packages, which do not know each other."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

from tests.support import ROOT, output_of

KERNELS = {"cute_kernels", "triton_kernels"}
LINKED = {"dispatch", *KERNELS}
MAY_IMPORT = {
    "cute_kernels": set(),
    "triton_kernels": set(),
    "dispatch": KERNELS,
    "hybrid": LINKED,
}


def layers_imported(source, package):
    """The layers that some source reaches. A name that is not installed stands for itself."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
        else:
            continue
        for top, second, *_ in (f"{name}.".split(".") for name in names):
            if top == "hybrid":
                yield second if second in LINKED else top
            elif top in {*LINKED, "bench", "examples", "tests"}:
                yield f"top-level {top}"


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_imports_go_one_way(layer):
    paths = [path for path in (ROOT / layer).rglob("*.py") if path.resolve() == path]
    assert paths
    for path in paths:
        folders = path.relative_to(ROOT).parts[:-1]
        package = ".".join(folders if layer == "hybrid" else ("hybrid", *folders))
        reached = set(layers_imported(path.read_text(), package))
        assert reached <= {layer, *MAY_IMPORT[layer]}, Path(*folders, path.name)


@pytest.mark.parametrize(
    ("source", "layer"),
    [
        ("from ...dispatch.arch import Arch", "dispatch"),
        ("def f():\n    from ... import triton_kernels", "triton_kernels"),
        ("from ... import matmul", "hybrid"),
        ("import hybrid", "hybrid"),
        ("import triton_kernels.gemm", "top-level triton_kernels"),
    ],
)
def test_every_form_of_import_is_seen(source, layer):
    assert list(layers_imported(source, "hybrid.cute_kernels.sm90")) == [layer]


def test_importing_and_explaining_load_no_compiler_and_leave_cuda_alone():
    code = """
        import sys, torch, hybrid
        a = torch.empty(64, 64, dtype=torch.bfloat16, device="meta")
        backend = hybrid.explain(a, a, arch="sm_90").backend
        print(backend, torch.cuda.is_initialized(), sorted({"cutlass", "typer"} & set(sys.modules)))
    """
    assert output_of(code) == "cute False []\n"
