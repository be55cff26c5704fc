"""Reads a core's machine code, and fails on what would be slow or costly on a GPU that we cannot try.

    python tools/check_code.py libgemcut_core.so    # with cuobjdump and nvdisasm on the PATH

- A call into the driver, for which CUDA sets aside gigabytes of stack.
- A spill in a main loop, which is the innermost loop around a tensor-core instruction. Those that
  `KNOWN_SPILLS` lists are printed, and fail only if they grow.
"""

import re
import subprocess
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_INSTRUCTION = re.compile(r"\s+/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([\w.]+)([^;]*);")
_TENSOR_CORE = re.compile(r"[HIQO]G?MMA|UTC\w*MMA")

# The most loads and stores of local memory in main loops, by architecture and mangled name. The manual's
# speeds were measured with Hopper's spills. The remedies, smaller tiles or fewer blocks an SM, are untimed.
KNOWN_SPILLS = {
    r"sm_90a .*decode_kernel.*ELi2EEE": 33,  # 9 to 16 rows, in the registers of half an SM
    r"sm_100 .*decode_kernel.*ELi2EEE": 20,
    r"sm_100 .*decode_kernel.*Li4ELi32EEELi2EEE": 80,  # int4 in groups of 32
    r"sm_1\d\d .*by_token_kernel.*Li8ELi32E": 4,  # int8 in groups of 32
    r"latent_attend_kernel": 3,
    r"prefill_kernel.*Li128E": 19,  # heads of 128
}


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


def spills_in_main_loops(code: list[Instruction]) -> int:
    def addresses(pattern: str | re.Pattern[str]) -> list[int]:
        return [one.address for one in code if re.match(pattern, one.name)]

    # The slow paths of waits lie after the last exit, and their jumps back make no loop.
    end = max(addresses("EXIT"), default=0)
    branches = (one for one in code if one.name.startswith("BRA") and one.address < end)
    jumps = ((int(one.operands.split()[-1], 16), one.address) for one in branches)
    loops = sorted((range(to, at + 1) for to, at in jumps if to <= at), key=len)
    innermost = {next((loop for loop in loops if at in loop), range(0)) for at in addresses(_TENSOR_CORE)}
    return sum(any(at in loop for loop in innermost) for at in addresses("STL|LDL"))


def faults(title: str, code: list[Instruction]) -> list[str]:
    found = ["calls the driver"] * any(one.name.startswith("CALL.ABS") for one in code)
    known = max((most for pattern, most in KNOWN_SPILLS.items() if re.search(pattern, title)), default=0)
    spills = spills_in_main_loops(code)
    if spills > known:
        found.append(f"has {spills} loads and stores of local memory in a main loop")
    elif spills:
        print(f"known: {title} has {spills} spills in a main loop", file=sys.stderr)
    return found


def main(path: str) -> int:
    with subprocess.Popen(["cuobjdump", "--dump-sass", path], stdout=subprocess.PIPE, text=True) as process:
        verdicts = [(title, faults(title, code)) for title, code in kernels(process.stdout or ())]
    complaints = [f"{title} {fault}" for title, found in verdicts for fault in found]
    if process.returncode or not verdicts:
        complaints.append(f"cuobjdump found no machine code in {path}")
    print("\n".join(complaints) or f"{len(verdicts)} kernels have no new fault", file=sys.stderr)
    return bool(complaints)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
