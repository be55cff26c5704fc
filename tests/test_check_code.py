"""tools/check_code.py, on listings in cuobjdump's form."""

import runpy
from pathlib import Path

import pytest

TOOL = runpy.run_path(str(Path(__file__).parents[1] / "tools/check_code.py"))
MMA, SPILL = "HMMA.16816.F32 R4, R8, R12, R4", "@!P1 LDL.LU R3, [R1+0x8]"


@pytest.mark.parametrize(
    ("code", "fault"),
    [
        (["NOP", MMA, SPILL, "@P0 BRA 0x10", "EXIT"], "main loop"),
        ([SPILL, MMA, "@P0 BRA 0x10", "@P2 BRA 0x0", "EXIT"], None),  # only in the outer loop
        (["NOP", SPILL, "@P0 BRA 0x0", MMA, "EXIT"], None),
        (["@!P0 BRA 0x40", MMA, SPILL, "EXIT", "BRA.U !UP0, 0x10"], None),
        (["CALL.ABS.NOINC R2", "EXIT"], "driver"),
        (["CALL.REL.NOINC 0x20", "EXIT", "RET.REL.NODEC R2 0x0"], None),
    ],
)
def test_driver_calls_and_spills_in_main_loops_are_found(code, fault):
    lines = [
        f"        /*{16 * i:04x}*/    {text} ;    /* 0x000fe20000000f00 */" for i, text in enumerate(code)
    ]
    [(title, parsed)] = TOOL["kernels"](["\tcode for sm_120", "\t\tFunction : one", *lines])
    found = TOOL["faults"](parsed)
    assert (title, len(parsed)) == ("sm_120 one", len(code))
    assert [fault in each for each in found] == [True] if fault else found == []
