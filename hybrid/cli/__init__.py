"""The `hybrid` command. Each subcommand has a module of its own."""

from . import bench, check, explain, precompile, run, tune
from .common import plain_app, with_plain_errors

app = plain_app("A drop-in replacement for torch.matmul, on CuTe DSL and Triton kernels.")
for command in check.check, explain.explain, precompile.precompile, bench.bench, tune.tune:
    app.command()(with_plain_errors(command))
# What follows the script's name is the script's, and so are its errors.
app.command(context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True})(
    run.run
)


def main() -> None:
    app(prog_name="hybrid")
