"""The report of `--check-build`: Roundel is built against nothing, so it says what is installed."""

import roundel
from roundel.core.packages import find_package


def report() -> str:
    """In Horovod's format, which scripts search for lines such as `[X] PyTorch`."""
    from roundel.core import basics

    mpi, gloo = basics.mpi_built(), basics.gloo_built()
    sections = {
        "Frameworks": {
            "TensorFlow": _installed("tensorflow"),
            "PyTorch": _installed("torch"),
            "MXNet": False,
            "Keras": _installed("keras") or _installed("tf_keras"),
            "JAX": _installed("jax"),
        },
        "Controllers": {"MPI": mpi, "Gloo": gloo},
        "Tensor Operations": {
            "NCCL": bool(basics.nccl_built()),
            "DDL": basics.ddl_built(),
            "CCL": basics.ccl_built(),
            "MPI": mpi,
            "Gloo": gloo,
        },
    }
    lines = [f"Roundel v{roundel.__version__}:"]
    for title, parts in sections.items():
        lines += ["", f"Available {title}:"]
        lines += [f"    [{'X' if usable else ' '}] {name}" for name, usable in parts.items()]
    return "\n".join(lines)


def _installed(package: str) -> bool:
    """A mere folder of that name, such as one that pip left behind, has no origin."""
    spec = find_package(package)
    return spec is not None and spec.origin is not None
