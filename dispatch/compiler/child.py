"""A worker's program: `python child.py CONNECTION PACKAGE_FOLDER SYS_PATH...`. See `worker`."""

import os
import pickle
import shutil
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from multiprocessing.connection import Connection
from typing import Any

# The compilers import these if they can. They would treble a worker's size and its time to start.
UNWANTED = "torch", "jax"


def main() -> None:
    descriptor, package_folder, *sys.path[:] = sys.argv[1:]
    del sys.argv[1:]
    modules: dict[str, Any] = sys.modules
    modules.update(dict.fromkeys(UNWANTED))
    # The package without its `__init__`, which imports torch.
    modules["hybrid"] = module_from_spec(ModuleSpec("hybrid", None, is_package=True))
    modules["hybrid"].__path__.append(package_folder)
    from hybrid.dispatch.compiler.kernel import report_of

    connection, scratch = Connection(int(descriptor)), os.environ["TMPDIR"]
    reply: dict[str, bytes] | str | None = None
    while True:
        connection.send(reply)
        request = connection.recv_bytes()
        try:
            os.mkdir(scratch, 0o700)
            kernel, cache = pickle.loads(request)
            reply = kernel.build_into(cache)
            shutil.rmtree(scratch)
        except Exception as error:
            reply = report_of(error)


if __name__ == "__main__":
    main()
