"""Line tables for profilers, and what objects print as."""

import re

import pytest

import wavesmith as ws

SOURCE = """
b = ws.Builder("traced", target, threads=64)
x = b.param("x", ws.pointer_to(ws.f32)) + b.thread_id()
value = b.load(x)
b.store(x, ws.fast_exp2(value))
kernel = b.finish()
"""


def kernel_from(file_name, target):
    names = {"ws": ws, "target": ws.Target.named(target)}
    exec(compile(SOURCE, file_name, "exec"), names)
    return names["kernel"]


def instructions(assembly):
    return re.findall(r"^\t([a-z]\w*[._]\S+)", assembly, re.MULTILINE)


@pytest.mark.parametrize(("target", "mark"), [("gfx942", "v_exp"), ("gfx950", "v_exp"), ("sm_90a", "ex2")])
def test_a_line_table_names_the_source_and_changes_no_instruction(target, mark):
    kernel = kernel_from("/models/layer.py", target)
    plain, traced = ws.compile(kernel), ws.compile(kernel, line_table=True)
    assert ".loc" not in plain.assembly
    assert b"layer.py" not in plain.binary
    assert re.findall(r"\.loc\s+\d+ (\d+)", traced.assembly.split(mark)[0])[-1] == "5"
    assert "layer.py" in traced.assembly
    assert instructions(traced.assembly) == instructions(plain.assembly) != []
    if traced.binary:
        assert b".debug_line" in traced.binary
        assert b"layer.py" in traced.binary


@pytest.mark.parametrize("target", ["gfx950", "sm_90a"])
def test_a_files_name_stays_text(target):
    kernel = kernel_from('/é\\/a"\n\ts_trap 2; trap; $0 .vgpr_count: 999 /* .py', target)
    plain, traced = ws.compile(kernel), ws.compile(kernel, line_table=True)
    assert instructions(traced.assembly) == instructions(plain.assembly)
    assert repr(traced.resources) == repr(plain.resources)


def test_the_environment_asks_for_a_line_table(monkeypatch):
    kernel = kernel_from("layer.py", "gfx950")
    monkeypatch.setenv("WAVESMITH_LINE_TABLE", "1")
    assert b"layer.py" in ws.compile(kernel).binary
    device = ws.Device.open("emu:gfx950", check=True)
    x = device.upload([3.0] * 64, ws.f32)
    device.load(kernel).launch(1, x)
    assert x.download().tolist() == [8] * 64
    monkeypatch.setenv("WAVESMITH_LINE_TABLE", "yes")
    with pytest.raises(ws.Error, match="must be 0 or 1"):
        ws.compile(kernel)


def test_objects_print_what_they_hold(b):
    x = b.tensor_param("x", ws.TensorFormat(ws.bf16))
    assert repr(b) == "<Builder target=Target.named('gfx950') threads=64 cluster=1>"
    assert "element=bf16 rank=2" in repr(x)
    compiled = ws.compile(b.finish())
    assert "name='kernel'" in repr(compiled)
    assert "registers=" in repr(compiled)
    assert len(repr(compiled)) < 600
    assert repr(ws.amd.CachePolicy(sc1=True)) == "<CachePolicy sc0=False sc1=True non_temporal=False>"


def test_no_type_prints_as_a_bare_address():
    for module in (ws, ws.amd, ws.hopper):
        types = [kind for name, kind in vars(module).items() if isinstance(kind, type) and name[0] != "_"]
        assert types
        assert [kind for kind in types if kind.__repr__ is object.__repr__] == []
