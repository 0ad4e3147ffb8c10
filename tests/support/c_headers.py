"""Has the compiler compare Roundel's own declarations of C types with a package's headers."""

import importlib.util
import os
import subprocess
from pathlib import Path

import jobs


def pairs(words):
    """In "a=b", ours is called a and theirs b."""
    return [(word.split("=")[0], word.split("=")[-1]) for word in words.split()]


def same_fields(structs):
    """Each struct is our name, theirs, and the fields."""
    for ours, theirs, fields in structs:
        for mine, other in pairs(fields):
            yield f"offsetof({ours}, {mine}) == offsetof({theirs}, {other})"
            yield f"sizeof({ours}{{}}.{mine}) == sizeof({theirs}{{}}.{other})"


def check_conditions(package, prelude, conditions):
    headers = Path(importlib.util.find_spec(package).origin).parent / "include"
    compiler = [os.environ.get("CXX", "c++"), "-std=c++17", "-fsyntax-only", "-xc++", "-"]
    compiled = subprocess.run(
        [*compiler, "-I", jobs.ROOT / "csrc", "-isystem", headers],
        input=prelude + "".join(f"static_assert({each});\n" for each in conditions),
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert compiled.returncode == 0, compiled.stderr
