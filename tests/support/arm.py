"""The aarch64 LiteRT that `make test-arm` installs, under qemu."""

import torch

from support import fork_server
from support.runtimes import ROOT

HOME = ROOT / "build" / "runtimes" / "arm"
# XNNPACK picks its kernels by the features that qemu reports, and by the part number.
CORES = {
    "a53": ("cortex-a53", 0xD03),  # plain NEON
    "a76": ("cortex-a76", 0xD0B),  # with float16 and dot products
    "a710": ("max,sve=off,sme=off", 0xD47),  # with int8 matrix products too
}


def arm_interpreter(core, root):
    """Gives `run(model, calls, xnnpack)`, which gives the outputs of each call, all made on one interpreter.

    What the folder `root` has, qemu shows in place of this machine's files. XNNPACK crashes on an x86 `cpuinfo`.
    """
    cpu, part = CORES[core]
    facts = {"processor": 0, "CPU implementer": "0x41", "CPU architecture": 8, "CPU part": hex(part)}
    files = {"proc/cpuinfo": "".join(f"{key}\t: {value}\n" for key, value in facts.items())}
    files |= {f"sys/devices/system/cpu/{name}": "0\n" for name in ("possible", "present", "online")}
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    (root / "lib").symlink_to("/usr/aarch64-linux-gnu/lib")
    variables = {"QEMU_CPU": cpu, "QEMU_LD_PREFIX": str(root), "PYTHONPATH": str(HOME / "packages")}

    def run(model, calls, xnnpack=True):
        request = "interpreter", bytes(model), [[x.numpy() for x in call] for call in calls], xnnpack
        results, _ = fork_server.call(str(HOME / "bin" / "emulated"), *request, PACKAGE="ai_edge_litert", **variables)
        return [list(map(torch.from_numpy, outputs)) for outputs in results]

    return run
