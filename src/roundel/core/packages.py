"""Which optional packages there are."""

import importlib.util
from importlib.machinery import ModuleSpec


def find_package(name: str) -> ModuleSpec | None:
    """Doesn't import it. None also if an import hook refuses it, or a mock has its place."""
    try:
        return importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None


def import_failure(name: str) -> str | None:
    """Imports it, and gives the reason if that fails."""
    try:
        importlib.import_module(name)
    except (ImportError, OSError) as error:
        return str(error).partition("\n")[0].rstrip(".") or repr(error)
    return None
