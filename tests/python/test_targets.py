"""What a target says of its chip, and that docs/hardware.md says the same."""

import re
from pathlib import Path

import pytest

import wavesmith as ws

HARDWARE = Path(__file__).resolve().parents[2] / "docs/hardware.md"


def test_a_target_has_a_vendor_features_and_rates() -> None:
    hopper, cdna4 = ws.Target.named("sm_90a"), ws.Target.named("gfx950")
    assert (hopper.chip, hopper.vendor, hopper.is_amd) == (ws.Chip.sm_90a, ws.Vendor.nvidia, False)
    assert (cdna4.chip, cdna4.vendor, cdna4.is_amd) == (ws.Chip.gfx950, ws.Vendor.amd, True)
    assert hopper.has(ws.Feature.tma)
    assert not cdna4.has(ws.Feature.tma)
    assert ws.Feature.mx_products in cdna4.features
    assert (cdna4.can_copy_async(12), hopper.can_copy_async(12)) == (True, False)
    assert hopper.fp8_accumulation_error == 2**-7
    assert cdna4.rates.megahertz == 2400


def test_the_table_of_features_agrees_with_the_targets() -> None:
    section = HARDWARE.read_text().split("## Features")[1].split("\n## ")[0]
    header, _, *rows = [
        [cell.strip(" `") for cell in row.split("|")]
        for row in re.findall(r"^\|(.*)\|$", section, re.MULTILINE)
    ]
    documented = {
        row[0]: {chip for chip, cell in zip(header, row, strict=True) if cell == "yes"} for row in rows
    }
    assert documented == {
        feature.name: {target.name for target in ws.Target.all() if target.has(feature)}
        for feature in ws.Feature
    }


@pytest.mark.parametrize("length", [1, 2])
def test_a_bf16_atomic_without_an_instruction_keeps_its_addend(length: int) -> None:
    # Carried round a loop, the addend and the result share a register.
    b = ws.Builder("carry", ws.Target.named("sm_80"), threads=32)
    data = b.param("data", ws.pointer_to(ws.bf16))
    carried = b.var(b.load(data, length))
    with b.for_range(0, b.param("count", ws.i32)) as i:
        carried.value = b.atomic(ws.AtomicOp.add, data + 2 * i, carried)
    b.store(data, carried)
    ptx = ws.compile(b.finish()).assembly
    loops = re.findall(r"fma\.rn\.bf16\w* [^;]* (\S+); atom\S+ (\S+),", ptx)
    assert loops
    assert all(addend != result for addend, result in loops), ptx
