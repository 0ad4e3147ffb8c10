"""One rank of a job of checks. It adds a byte to its file for each check that passes."""

import faulthandler
import importlib.util
import json
import signal
import sys
from pathlib import Path

from roundel.core.basics import rank
from roundel.core.operations import barrier


def load(path):
    sys.path.insert(0, str(path.parent))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    sys.modules[path.stem] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def main(folder):
    # A job that times out is terminated, and then shows where each rank was.
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)
    checks = [name.split("::") for name in json.loads((folder / "checks.json").read_text())]
    modules = {path: load(Path(path)) for path in dict.fromkeys(path for path, _ in checks)}
    with (folder / f"passed.{rank()}").open("wb", buffering=0) as passed:
        for path, name in checks:
            getattr(modules[path], name)()
            barrier()
            passed.write(b".")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
