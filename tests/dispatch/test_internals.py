"""The contract with torch's private API: all of it is there, and none of it is needed to import."""

import re

from hybrid.dispatch import internals
from tests.support import ROOT, output_of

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


def test_no_other_module_reaches_for_torchs_private_modules():
    private = re.compile(r"""(?<!")\btorch\._(C|dynamo|functorch|subclasses)\b|forward_ad\._""")
    paths = {path.resolve() for path in (ROOT / "hybrid").rglob("*.py")}
    paths |= set((ROOT / "dispatch").rglob("*.py"))
    users = {path.name for path in paths if private.search(path.read_text())}
    assert users <= {"internals.py", "binding.py", "executor.py", "options.py"}
