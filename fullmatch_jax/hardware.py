"""Finds this machine's accelerator without JAX. run.sh runs it before installing."""

import subprocess
from pathlib import Path

_GOOGLE = "0x1ae0"
_TPU_CHIPS = {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}


def accelerator_extra(pci_devices: Path = Path("/sys/bus/pci/devices")) -> str | None:
    """Returns the package's extra for this machine: tpu, cuda, cuda12 or None."""
    for vendor in pci_devices.glob("*/vendor"):
        chip = vendor.with_name("device").read_text().strip()
        if vendor.read_text().strip() == _GOOGLE and chip in _TPU_CHIPS:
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
