"""A script that saves on every signal, and how to follow its output."""

# Python's handlers merge signals that come close together. The wake-up descriptor counts them all.
SAVES = """
import os, signal, subprocess, time, roundel.numpy as hvd
counter, wakeup = os.pipe()
os.set_blocking(wakeup, False)
signal.set_wakeup_fd(wakeup)
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda *_: None)
hvd.init()
loader = subprocess.Popen(["sleep", "300"])
print("ready", loader.pid, os.getpid())
got = b""
while not set(got) - {signal.SIGUSR1}:
    got += os.read(counter, 1)
    print("saving", hvd.allreduce(1, op=hvd.Sum))
time.sleep(1)
os.write(wakeup, b"\\0")
print("saved", list(got + os.read(counter, 99))[:-1], hvd.allreduce(1, op=hvd.Sum), loader.poll())
"""


def hear(process, word, ranks=2):
    lines = [process.stdout.readline() for _ in range(ranks)]
    assert all(word in line for line in lines), lines
    return lines


def saved(job):
    return [line.partition("saved ")[2] for line in job.stdout.splitlines() if "saved" in line]
