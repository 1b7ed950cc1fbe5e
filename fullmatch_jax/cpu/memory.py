"""Huge pages for the heap. This imports no JAX, so that a restart is quick."""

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
    if platform.libc_ver()[0] == "glibc" and _TUNABLE not in tunables:
        os.environ["GLIBC_TUNABLES"] = f"{tunables}:{_TUNABLE}=1".lstrip(":")
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
