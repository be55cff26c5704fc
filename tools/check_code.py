"""Reads a core's machine code, and fails on what would be slow or costly on a GPU that we cannot try.

    python tools/check_code.py libgemcut_core.so    # with cuobjdump and nvdisasm on the PATH

- A call into the driver, for which CUDA sets aside gigabytes of stack.
- A spill in a main loop, which is the innermost loop around a tensor-core instruction.
"""

import re
import subprocess
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_INSTRUCTION = re.compile(r"\s+/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([\w.]+)([^;]*);")
_TENSOR_CORE = re.compile(r"[HIQO]G?MMA|UTC\w*MMA")


class Instruction(NamedTuple):
    address: int
    name: str
    operands: str


def kernels(listing: Iterable[str]) -> Iterator[tuple[str, list[Instruction]]]:
    """Each one's architecture and name, and its code."""
    architecture, title, code = "", "", list[Instruction]()
    for line in listing:
        if found := _INSTRUCTION.match(line):
            code.append(Instruction(int(found[1], 16), found[2], found[3]))
        elif found := re.search(r"code for (sm_\w+)", line):
            architecture = found[1]
        elif found := re.search(r"Function : (\S+)", line):
            if code:
                yield title, code
            title, code = f"{architecture} {found[1]}", []
    if code:
        yield title, code


def faults(code: list[Instruction]) -> list[str]:
    def addresses(pattern: str | re.Pattern[str]) -> list[int]:
        return [one.address for one in code if re.match(pattern, one.name)]

    found = ["calls the driver"] * bool(addresses(r"CALL\.ABS"))
    # The slow paths of waits lie after the last exit, and their jumps back make no loop.
    end = max(addresses("EXIT"), default=0)
    branches = (one for one in code if one.name.startswith("BRA") and one.address < end)
    jumps = ((int(one.operands.split()[-1], 16), one.address) for one in branches)
    loops = sorted((range(to, at + 1) for to, at in jumps if to <= at), key=len)
    innermost = {next((loop for loop in loops if at in loop), range(0)) for at in addresses(_TENSOR_CORE)}
    if spills := [at for at in addresses("STL|LDL") if any(at in loop for loop in innermost)]:
        found.append(f"has {len(spills)} loads and stores of local memory in a main loop")
    return found


def main(path: str) -> int:
    with subprocess.Popen(["cuobjdump", "--dump-sass", path], stdout=subprocess.PIPE, text=True) as process:
        verdicts = [(title, faults(code)) for title, code in kernels(process.stdout or ())]
    complaints = [f"{title} {fault}" for title, found in verdicts for fault in found]
    if process.returncode or not verdicts:
        complaints.append(f"cuobjdump found no machine code in {path}")
    print("\n".join(complaints) or f"{len(verdicts)} kernels are clean", file=sys.stderr)
    return bool(complaints)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
