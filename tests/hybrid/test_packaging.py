"""What a wheel holds, when it is built from the source archive outside the checkout."""

import shutil
import zipfile

from tests.support import ROOT, output_of

LINKED = "dispatch", "cute_kernels", "triton_kernels"


def test_a_wheel_holds_hybrid_and_nothing_else(tmp_path):
    source = tmp_path / "source"
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "*venv*")
    shutil.copytree(ROOT, source, symlinks=True, ignore=ignored)
    output_of(["-m", "build", "--no-isolation", "--outdir", tmp_path, source], PYTHONPATH=None)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
        (entry_points,) = (name for name in archive.namelist() if name.endswith("entry_points.txt"))
        assert b"hybrid = hybrid.cli:main" in archive.read(entry_points)

    def modules(folder):
        return {path.relative_to(source).as_posix() for path in (source / folder).rglob("*.py")}

    linked = {f"hybrid/{name}" for folder in LINKED for name in modules(folder)}
    assert names == {"hybrid/py.typed", *modules("hybrid"), *linked}
