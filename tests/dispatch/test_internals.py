"""The contract with torch's private API: all of it is there, and none of it is needed to import."""

import ast
import pkgutil
import re

import pytest
import torch

from hybrid.dispatch import internals
from hybrid.ops.plain.subclasses import takes_our_operators
from tests.support import ROOT, output_of

NOT_TORCHS = "_replace", "_asdict", "_fields", "_make", "_config"  # of tuples, and of a process
NOT_TORCHS += ("_apply_gate",)  # of transformers' interface for experts

WITHOUT = """
    import os, pkgutil, sys, warnings, torch

    def try_without(paths):
        def resolve_unless_hidden(path, resolve=pkgutil.resolve_name):
            return resolve("torch.absent" if path.removeprefix("torch.") in paths else path)

        pkgutil.resolve_name = resolve_unless_hidden
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            import hybrid
        said = "\\n".join(str(warning.message) for warning in caught)
        assert all(f"has no torch.{path}," in said for path in paths), said
        x = torch.ones(2, 2, requires_grad=True)
        try:
            with hybrid.override(), hybrid.options(backend="torch"), torch.autocast("cpu"):
                hybrid.linear(x, x, x[0], activation="relu").sum().backward()
            print(x.grad.sum().item(), flush=True)
        except NotImplementedError as error:
            print(error, flush=True)

    for group in sys.argv[1:]:
        if not os.fork():
            try_without(group.split())
            os._exit(0)
        assert os.wait()[1] == 0
"""


def test_this_torch_has_every_symbol():
    assert internals.MISSING == []


def test_a_missing_symbol_costs_a_warning_and_at_most_its_feature():
    replaceable = [path for path, has_substitute in internals.USED.items() if has_substitute]
    groups = " ".join(replaceable), "_C._AutoDispatchBelowAutograd", " ".join(internals.USED)
    substituted, spared, bare = output_of(WITHOUT, *groups).splitlines()
    assert substituted == spared == "20.0"
    assert re.fullmatch(r"torch \S+ has no torch\.\S+, which costs hybrid .*", bare)


def test_without_a_way_to_remove_an_entry_only_one_is_ever_made(monkeypatch):
    """Torch 2.11 would release a reference too many for each entry that it dropped."""
    made = []
    monkeypatch.setattr(internals, "_remove_from_tls", None)
    monkeypatch.setattr(internals, "_put_in_tls", lambda key, _value: made.append(key))
    monkeypatch.setattr(internals, "_is_in_tls", made.__contains__)
    x = torch.ones((), requires_grad=True)
    x.register_hook(lambda _grad: internals.share_with_autograd("a key", "in a pass"))
    x.backward()
    assert made == []
    for value in "outer", "inner", "outer", None:
        internals.share_with_autograd("a key", value)
        assert internals.shared_with_autograd("a key") == value
    assert made == ["a key"]


def private_names(source):
    """Those that some source reaches and does not define: as attributes, imports or text."""
    nodes = list(ast.walk(ast.parse(source)))
    used, own = set(), set(NOT_TORCHS)
    for node in nodes:
        match node:
            case ast.FunctionDef(name=name) | ast.Attribute(attr=name, ctx=ast.Store()) if (
                not hasattr(node, "value") or ast.unparse(node.value) == "self"
            ):
                own.add(name)
            case ast.Attribute(attr=name) if ast.unparse(node.value) != "self":
                used.add(name)
            case ast.Call(ast.Name("getattr" | "hasattr"), [_, ast.Constant(str(name)), *_]):
                used.add(name)
    used -= own
    for node in nodes:  # a path that starts at torch is torch's, whatever else has its name
        match node:
            case ast.Import(names):
                paths = [alias.name for alias in names]
            case ast.ImportFrom(str(module), names, 0):
                paths = [f"{module}.{alias.name}" for alias in names]
            case ast.Constant(str(text)):
                paths = [text]
            case _:
                paths = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
        used.update(*(x.split(".") for x in paths if re.fullmatch(r"torch(\.\w+)+", x)))
    return {name for name in used if re.fullmatch(r"_(?!_.*__$)\w+", name)}


def test_no_other_module_uses_a_private_name_of_torchs():
    paths = [path for top in ("hybrid", "dispatch") for path in (ROOT / top).rglob("*.py")]
    found = {
        str(path.relative_to(ROOT)): names
        for path in paths
        if path.resolve() == path and (names := private_names(path.read_text()))
    }
    assert "_C" in found.pop("dispatch/internals.py")
    assert found == {}


@pytest.mark.parametrize(
    "path",
    [
        "_subclasses.fake_tensor.FakeTensor",
        "_subclasses.functional_tensor.FunctionalTensor",
        "distributed._functional_collectives.AsyncCollectiveTensor",
    ],
)
def test_torchs_transparent_subclasses_are_recognised(path):
    assert takes_our_operators(pkgutil.resolve_name(f"torch.{path}"))


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("torch._int_mm(a, b)\ndef _int_mm(): ...", {"_int_mm"}),
        ("import torch._dynamo", {"_dynamo"}),
        ("from torch.utils import _pytree as tree", {"_pytree"}),
        ("from torch._inductor.utils import x", {"_inductor"}),
        ("tensor._base, getattr(node, '_forward_cls')", {"_base", "_forward_cls"}),
        ("kind == 'torch._subclasses.FakeTensor'", {"_subclasses"}),
        ("self._x = torch.__version__; other._x; options._replace(a=1)", set()),
    ],
)
def test_every_form_of_private_name_is_seen(source, names):
    assert private_names(source) == names
