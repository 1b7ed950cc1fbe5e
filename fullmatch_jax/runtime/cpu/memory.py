"""glibc's heap. This imports no JAX, so that a restart is quick."""

import ctypes
import os
import platform
import sys

_TUNABLE = "glibc.malloc.hugetlb"


def restart_with_huge_pages() -> None:
    """Replaces this process with one in which glibc asks the kernel for huge pages.

    XLA gets a step's activations from the system anew each time, and with small pages
    the faults take an eighth of the step. glibc reads the setting only at start.
    """
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    if _has_glibc() and _TUNABLE not in tunables:
        os.environ["GLIBC_TUNABLES"] = f"{tunables}:{_TUNABLE}=1".lstrip(":")
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def release_free_memory() -> None:
    """Gives the system back what the compiler has used and freed."""
    if _has_glibc():
        ctypes.CDLL(None).malloc_trim(0)


def _has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"
