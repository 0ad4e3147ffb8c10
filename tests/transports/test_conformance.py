"""The one suite that every transport passes, on pretend hosts and on the lab's."""

import jobs
import pytest

SLOW = pytest.mark.slow
TRANSPORTS = {
    "mpich": {"flags": ["--mpi"], "mpi": "mpich"},
    "openmpi": {"flags": ["--mpi"], "mpi": "openmpi"},
    "gloo": {"flags": ["--gloo"]},
}
LAYOUTS = {
    "1+1": [1, 1],
    "2+2": [2, 2],
    "3+1": [3, 1],
    "1+2+3": [1, 2, 3],
    "cyclic": ["a", "b", "a", "b"],
}
QUICK = {"mpich-1+2+3", "gloo-cyclic"}


def layout(transport, hosts, marks=(), rounds=2, **options):
    count = len(set(hosts)) if isinstance(hosts[0], str) else len(hosts)
    expected = "shared memory" if count == 1 else "gloo" if transport == "gloo" else "mpi"
    env = {"EXPECTED_TRANSPORT": expected, "EXPECTED_HOSTS": str(count)}
    env["PROPERTY_ROUNDS"] = str(rounds)
    return {**TRANSPORTS.get(transport, {}), "hosts": hosts, "env": env, "marks": marks, **options}


def pretend(transport, name):
    marks = [] if f"{transport}-{name}" in QUICK else [SLOW]
    # Open MPI is installed with the lab.
    marks += [pytest.mark.cluster] * (transport == "openmpi")
    return layout(transport, LAYOUTS[name], marks, rounds=4 if marks else 2)


test_conformance = jobs.checks(
    __file__,
    "checks_hosts.py",
    "../numpy/checks_properties.py",
    "../numpy/checks_semantics.py",
    layouts={
        "shared-memory-2": layout(None, [2]),
        **{f"{each}-{name}": pretend(each, name) for each in TRANSPORTS for name in LAYOUTS},
        **{f"{each}-lab-2x2": layout(each, [2, 2], lab=True) for each in TRANSPORTS},
        "mpich-lab-8x2": layout("mpich", [2] * 8, rounds=1, lab=True),
        "openmpi-lab-8x2": layout("openmpi", [2] * 8, SLOW, rounds=1, lab=True),
        "gloo-lab-8x2": layout("gloo", [2] * 8, SLOW, rounds=1, lab=True),
    },
)
