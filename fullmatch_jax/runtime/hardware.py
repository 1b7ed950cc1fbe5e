"""Finds this machine's hardware without JAX. run.sh runs it before installing."""

import subprocess
from pathlib import Path

_GOOGLE = "0x1ae0"
_TPU_CHIPS = {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}
_TPU_CHIPS |= {"0x007c", "0x0083"}
_PCI_DEVICES = Path("/sys/bus/pci/devices")


def num_cores() -> int:
    """Counts the cores that this process may use, within a container's quota."""
    import joblib  # Late, since nothing is installed when run.sh needs this file.

    return joblib.cpu_count()


def has_bfloat16_instructions(cpu_info: Path = Path("/proc/cpuinfo")) -> bool:
    """Says whether the CPU has AVX-512's, as AMD's Zen 4 and recent Xeons do."""
    return cpu_info.exists() and "avx512_bf16" in cpu_info.read_text().split()


def has_tpu(pci_devices: Path = _PCI_DEVICES) -> bool:
    """Says whether this machine has TPU chips."""
    return any(
        vendor.read_text().strip() == _GOOGLE
        and vendor.with_name("device").read_text().strip() in _TPU_CHIPS
        for vendor in pci_devices.glob("*/vendor")
    )


def accelerator_extra(pci_devices: Path = _PCI_DEVICES) -> str | None:
    """Returns the package's extra for this machine: tpu, cuda, cuda12 or None."""
    if has_tpu(pci_devices):
        return "tpu"
    query = "--query-gpu=driver_version,compute_cap"
    try:
        answer = subprocess.check_output(
            ["nvidia-smi", query, "--format=csv,noheader"], text=True, timeout=60
        )
    except (OSError, subprocess.SubprocessError):
        return None
    if not answer.strip():
        return None
    try:
        driver, capability = answer.splitlines()[0].split(",")
        # These are the least that JAX's CUDA 13 wheels run on.
        recent = int(driver.split(".")[0]) >= 580 and float(capability) >= 7.5
    except ValueError:
        recent = False
    return "cuda" if recent else "cuda12"


if __name__ == "__main__":
    print(accelerator_extra() or "")
