import importlib.util
import shutil
import subprocess
from pathlib import Path

import jobs

HEADER = Path("bridges", "tensorflow_api.h")


def compare(source_root):
    include = Path(importlib.util.find_spec("tensorflow").origin).with_name("include")
    command = ["c++", "-std=c++17", "-fsyntax-only", "-I", source_root, "-isystem", include]
    # The slim build leaves out declarations that need Abseil, none of which the bridge uses.
    command += ["-DIS_SLIM_BUILD", Path(__file__).with_name("c_api_layout.cpp")]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_our_declarations_match_the_installed_headers():
    result = compare(jobs.ROOT / "csrc")
    assert result.returncode == 0, result.stderr


def test_a_wrong_declaration_would_be_noticed(tmp_path):
    (tmp_path / HEADER).parent.mkdir()
    copy = Path(shutil.copy(jobs.ROOT / "csrc" / HEADER, tmp_path / HEADER))
    copy.write_text(copy.read_text().replace("X(int64_t, Dim,", "X(int, Dim,"))
    result = compare(tmp_path)
    assert result.returncode != 0 and "Dim" in result.stderr
