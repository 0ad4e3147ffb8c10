"""Prefixes, whole lines and progress bars."""

import math
import random
import re
import signal
import subprocess
from pathlib import Path

from roundel.launch.lines import BREAK_IN_S, MAX_HELD_BYTES, SHOW_PARTIAL_S, Merger, Source


class Screen:
    """A merger of two sources, on a clock that the test turns."""

    def __init__(self):
        self.shown = bytearray()
        self._merger = Merger()
        self._sources = {name: Source(f"{name}:".encode(), self.shown.extend) for name in "ab"}

    def at(self, now, **data):
        for name, each in data.items():
            self._merger.add(self._sources[name], each, now)
        return self._merger.flush(now)


def test_pieces_of_a_line_are_joined():
    screen = Screen()
    assert screen.at(0, a=b"one", b=b"two") == SHOW_PARTIAL_S
    assert screen.at(0.01, b=b" 2\n\n", a=b" 1\r\n") == math.inf
    assert screen.shown == b"a:one 1\r\nb:two 2\nb:\n"


def test_an_unfinished_line_shows_and_others_wait_for_its_end():
    screen = Screen()
    screen.at(screen.at(0, a=b"loading"))
    screen.at(0.2, b=b"news\n", a=b"...")
    assert screen.shown == b"a:loading..."
    screen.at(0.3, a=b" done\n")
    assert screen.shown == b"a:loading... done\nb:news\n"


def test_a_line_that_stays_open_is_cut():
    screen = Screen()
    screen.at(screen.at(0, a=b"loading"))
    assert screen.at(5, b=b"news\n") == 5 + BREAK_IN_S
    screen.at(5 + BREAK_IN_S)
    screen.at(9, a=b"done\n")
    assert screen.shown == b"a:loading\nb:news\na:done\n"


def test_prefixes_can_be_left_out(launcher):
    assert launcher.run("-np", "2", "--no-prefix", "echo", "one").stdout == "one\none\n"


def test_progress_bars_keep_their_prefix():
    screen = Screen()
    screen.at(screen.at(0, a=b"1/3"))
    for piece in (b"\b\b\b\r", b"2/3", b"\r3/3\r", b"\n"):
        screen.at(1, a=piece)
    assert screen.shown == b"a:1/3\b\b\b\ra:2/3\ra:3/3\r\n"


def test_an_endless_line_is_not_held_in_memory():
    screen = Screen()
    screen.at(0, a=b"x" * (MAX_HELD_BYTES + 1))
    assert len(screen.shown) > MAX_HELD_BYTES


def test_whatever_the_timing_no_byte_is_lost_or_lands_in_another_line():
    generator = random.Random(0)
    for _ in range(300):
        screen, now, sent = Screen(), 0, {"a": b"", "b": b""}
        for _ in range(30):
            name = generator.choice("ab")
            data = bytes(generator.choices(b"xy\0\xff\b\r\n", k=generator.randint(1, 5)))
            sent[name] += data
            now += generator.choice([0, 0.05, 0.5, 2])
            assert screen.at(now, **{name: data}) > now
        for second in range(1, 4):
            screen.at(now + second * BREAK_IN_S, **({"a": b"", "b": b""} if second == 1 else {}))
        *lines, rest = screen.shown.split(b"\n")
        assert rest == b""
        assert all(line[:2] in (b"a:", b"b:") for line in lines)
        for name, data in sent.items():
            prefix = f"{name}:".encode()
            own = b"".join(line.replace(prefix, b"") for line in lines if line.startswith(prefix))
            assert own == data.replace(b"\n", b"")


def test_lines_of_busy_ranks_stay_whole_and_in_order(launcher):
    code = """
        for i in range(300):
            print(i, str(rank) * (200_000 if i == 7 else 500), file=[sys.stdout, sys.stderr][i % 2])
    """
    lines = launcher.run("-np", "3", python=code, stderr=subprocess.STDOUT).stdout.splitlines()
    assert len(lines) == 900
    for rank in range(3):
        for first, stream in enumerate(["stdout", "stderr"]):
            prefix = f"[{rank}]<{stream}>:"
            assert [line for line in lines if line.startswith(prefix)] == [
                f"{prefix}{i} {str(rank) * (200_000 if i == 7 else 500)}"
                for i in range(first, 300, 2)
            ]


def test_any_bytes_pass_on_the_matching_stream(launcher):
    code = r"os.write(1, b'\xff\x00\x1b[1m'); os.write(2, b'\xfe\n')"
    result = launcher.run("-np", "1", python=code, text=False)
    assert result.stdout == b"[0]<stdout>:\xff\x00\x1b[1m\n"
    assert result.stderr == b"[0]<stderr>:\xfe\n"


def test_a_prompt_shows_live_and_only_rank_0_reads_the_input(launcher):
    code = "print(input('name? ')) if rank == 0 else sys.exit(len(sys.stdin.read()))"
    process = launcher.start("-np", "2", python=code, stdin=subprocess.PIPE)
    assert process.stdout.read(18) == b"[0]<stdout>:name? "
    assert process.communicate(b"Roundel\n") == (b"Roundel\n", b"")
    assert process.returncode == 0


def test_a_closed_pipe_ends_the_job_quietly(launcher):
    process = launcher.start("-np", "2", "yes")
    assert process.stdout.readline().endswith(b"<stdout>:y\n")
    process.stdout.close()
    assert process.stderr.read() == b""
    assert process.wait() == 128 + signal.SIGPIPE


def test_a_reader_that_has_stopped_does_not_block_a_signal(launcher):
    process = launcher.start("-np", "1", "yes", stderr=subprocess.STDOUT)
    process.stdout.readline()
    process.terminate()
    assert process.wait(60) == 128 + signal.SIGTERM


def test_a_full_disk_loses_output_but_not_the_job(launcher):
    with Path("/dev/full").open("wb") as full:
        result = launcher.run("-np", "2", "echo", "hello", stdout=full)
    assert result.returncode == 0
    assert result.stderr.count("No space left") == 1


def test_copies_in_files_and_timestamps(launcher, tmp_path):
    script = 'echo "out $HOROVOD_RANK"; echo err >&2'
    flags = ["-np", "11", "--output-filename", "my logs", "-prefix-timestamp"]
    result = launcher.run(*flags, "sh", "-c", script)
    assert re.search(r"(?m)^\w{3} \w{3} [ \d]\d [\d:]{8} \d{4}\[3\]<stdout>:out 3$", result.stdout)
    assert (tmp_path / "my logs/rank.03/stdout").read_text() == "out 3\n"
    assert (tmp_path / "my logs/rank.10/stderr").read_text() == "err\n"
