"""cuda-report.py EXTRA: compiles the device code with that extra's NVRTC, lists its registers, and fails on spills."""

import ctypes
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import requires
from pathlib import Path

ARCHITECTURES = (75, 80, 86, 87, 89, 90)
ENTRY = re.compile(
    r"properties for (\w+)\n.*?(\d+) bytes stack frame, (\d+) bytes spill stores.*\n.*?Used (\d+) registers"
)


def main(extra: str) -> None:
    # The two extras exclude each other, so each gets a folder of its own.
    if not (folder := Path(f".venv-{extra}")).exists():
        needs = [need.partition(";")[0] for need in requires("feedline") or () if extra in need.partition(";")[2]]
        subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", f"--target={folder}", *needs], check=True)
    sys.path.insert(0, str(folder))
    ctypes.CDLL(next(folder.rglob("libnvrtc.so.*")))  # The bindings would only look for it in site-packages.
    from cuda.bindings import nvrtc

    from feedline_server.kernels.cuda.compiling import compile_for

    print("NVRTC {}.{}".format(*nvrtc.nvrtcVersion()[1:]))
    with ThreadPoolExecutor(2) as pool:
        reports = [compiled.report for compiled in pool.map(compile_for, ARCHITECTURES)]
    for architecture, report in zip(ARCHITECTURES, reports, strict=True):
        entries = sorted(ENTRY.findall(report))
        for name, stack, spills, registers in entries:
            print(f"  sm_{architecture} {name:12}{registers:>4} registers,{stack:>4} bytes of stack, {spills} spilled")
        if not entries or any(int(spills) for _, _, spills, _ in entries):
            sys.exit(report or "NVRTC reports nothing")


if __name__ == "__main__":
    main(sys.argv[1])
