"""tools/check_code.py, on listings in cuobjdump's form."""

import runpy
from pathlib import Path

import pytest

TOOL = runpy.run_path(str(Path(__file__).parents[1] / "tools/check_code.py"))
MMA, SPILL = "HMMA.16816.F32 R4, R8, R12, R4", "@!P1 LDL.LU R3, [R1+0x8]"


def faults(architecture, name, code):
    lines = [
        f"        /*{16 * i:04x}*/    {text} ;    /* 0x000fe20000000f00 */" for i, text in enumerate(code)
    ]
    [(title, parsed)] = TOOL["kernels"]([f"\tcode for {architecture}", f"\t\tFunction : {name}", *lines])
    assert (title, len(parsed)) == (f"{architecture} {name}", len(code))
    return TOOL["faults"](title, parsed)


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
    found = faults("sm_120", "one", code)
    assert [fault in each for each in found] == [True] if fault else found == []


@pytest.mark.parametrize(
    ("architecture", "spills", "fails"), [("sm_90a", 2, False), ("sm_90a", 34, True), ("sm_120", 2, True)]
)
def test_a_known_spill_fails_if_it_grows_or_spreads(architecture, spills, fails):
    code = [MMA, *[SPILL] * spills, "@P0 BRA 0x0", "EXIT"]
    assert bool(faults(architecture, "decode_kernelINS_3Fp8I6__halfEELi2EEEv", code)) == fails
