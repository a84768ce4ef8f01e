"""`compile gemm`."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

COMPILE = ["compile", "gemm", "--shape", "512x512x512", "--no-cache", "-o", "out"]


@pytest.mark.parametrize(
    ("target", "form", "mark"),
    [
        ("gfx942", "binary", b"\x7fELF"),
        ("gfx950", "binary", b"\x7fELF"),
        ("gfx950", "asm", b"v_mfma"),
        ("gfx950", "llvm", b"amdgpu_kernel"),
        ("gfx950", "ir", b"barrier"),
        ("sm_90a", "asm", b"wgmma.mma_async"),
    ],
)
def test_each_form(cli, target, form, mark):
    report = cli.json(*COMPILE, "--target", target, "--emit", form)
    code = cli.files()["out"]
    assert mark in code
    assert (report["target"], report["output_bytes"]) == (target, len(code))


def test_a_line_table(cli):
    words = [*COMPILE, "--target", "gfx950", "--config", "tile_m=64 tile_n=64", "--line-table"]
    cli.json(*words)
    assert b".debug_line" in cli.files()["out"]
    assert "WAVESMITH_LINE_TABLE=1" in cli.refusal(*words, "--emit", "bundle")


def test_standard_output_is_appended_to(cli):
    (cli.folder / "all.s").write_text("earlier\n")
    with (cli.folder / "all.s").open("a") as listing:
        words = [*COMPILE[:-1], "/dev/stdout", "--target", "gfx950", "--emit", "asm"]
        subprocess.run([cli.program, *words], stdout=listing, check=True)
    text = (cli.folder / "all.s").read_text()
    assert text.startswith("earlier\n")
    assert "v_mfma" in text


def test_the_report(cli):
    report = cli.json(*COMPILE, "--target", "gfx950")
    assert 0 < report["resources"]["registers"] <= 512
    assert report["resources"]["blocks_per_unit"] >= 1
    assert 0 < report["shared_bytes"] <= 160 * 1024
    assert {"build", "optimize", "link"} <= report["milliseconds"].keys()
    text = cli.run(*COMPILE, "--target", "gfx950").stdout
    assert all(word in text for word in ["registers", "spills", "shared memory", "occupancy", "milliseconds"])


def test_the_code_depends_on_the_layout_and_on_nothing_else(cli):
    def code(layout):
        cli.run(*COMPILE, "--target", "gfx942", "--layout", layout)
        return cli.files()["out"]

    assert code("nt") == code("nt") != code("tn")


def test_one_row_keeps_its_layout(cli):
    def code(layout):
        words = [
            "compile",
            "gemm",
            "--shape",
            "1x64x64",
            "--target",
            "gfx942",
            "--emit",
            "bundle",
            "-o",
            layout,
        ]
        assert cli.json(*words, "--layout", layout, "--tile", "64x64")["layout"] == layout
        return json.loads((cli.folder / layout / "launch.json").read_text())["kernels"]

    contiguous = [
        {kernel["parameters"][0]["contiguous_axis"] for kernel in code(layout)} for layout in ("nt", "tt")
    ]
    assert [1 in axes for axes in contiguous] == [False, True]


def test_a_cubin_from_ptxas(cli):
    if shutil.which("ptxas") is None:
        pytest.skip("no ptxas on the PATH")
    assert cli.json(*COMPILE, "--target", "sm_90a")["resources"]["registers"] > 0
    assert cli.files()["out"].startswith(b"\x7fELF")


def test_resources_from_the_cuda_driver(cli, cuda):
    cli.environment["PATH"] = ""
    report = cli.json(*COMPILE, "--target", "sm_90a", "--emit", "asm")
    assert "driver" in report["milliseconds"]
    assert report["resources"] is not None
    assert report["warnings"] == []


def test_with_no_assembler_there_is_only_ptx(cli):
    cli.environment |= {"PATH": "", "CUDA_VISIBLE_DEVICES": ""}
    report = cli.json(*COMPILE, "--target", "sm_90a", "--emit", "asm")
    assert report["resources"] is None
    assert "no ptxas" in report["warnings"][0]
    assert "no ptxas on the PATH" in cli.refusal(*COMPILE, "--target", "sm_90a")


@pytest.mark.parametrize(
    ("options", "cause"), [("--dtype e4m3", "e4m3fnuz"), ("--config cluster_m=2", "cluster")]
)
def test_what_the_chip_lacks(cli, options, cause):
    (cli.folder / "out").write_text("an earlier result")
    assert cause in cli.refusal(*COMPILE, "--target", "gfx942", *options.split())


def test_the_cost_model_says_where_it_is_uncalibrated(cli):
    words = [*COMPILE, "--emit", "ir", "--target"]
    assert "uncalibrated" in cli.run(*words, "gfx942").stdout
    assert cli.json(*words, "gfx942")["cost_model"] == {"calibrated": False, "microseconds": None}
    assert cli.json(*words, "sm_90a")["cost_model"]["microseconds"] > 0


def test_a_bundle_is_a_folder_with_a_variant_for_each_range_of_m(cli):
    report = cli.json(*COMPILE, "--target", "gfx942", "--emit", "bundle")
    files = {path.name: path.read_bytes() for path in (cli.folder / "out").iterdir()}
    assert report["output_bytes"] == sum(map(len, files.values()))
    manifest = json.loads(files.pop("launch.json"))
    assert {kernel["file"] for kernel in manifest["kernels"]} == files.keys()
    assert len(report["variants"]) > 1
    assert any(name.endswith(report["configuration"]["text"]) for name in report["variants"])

    # As docs/bundles.md gives it, for whoever reads the format without our library.
    stated, checksum = manifest.pop("checksum"), 0xCBF29CE484222325
    for byte in json.dumps(manifest, sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode():
        checksum = (checksum ^ byte) * 0x100000001B3 % 2**64
    assert stated == f"{checksum:016x}"


def test_an_output_keeps_its_extended_attributes(cli):
    output = cli.folder / "out"
    output.write_text("an earlier result")
    try:
        os.setxattr(output, "user.note", b"mine")
    except OSError:
        pytest.skip("the file system has no extended attributes")
    cli.run(*COMPILE, "--target", "gfx942", "--emit", "ir")
    assert output.read_text() != "an earlier result"
    assert os.getxattr(output, "user.note") == b"mine"


def test_a_bundle_of_attention(cli):
    words = "compile attention --target gfx950 --shape 1x2x64x64 --causal --emit bundle -o out"
    assert "usual" in cli.json(*words.split())["variants"]
    assert json.loads((cli.folder / "out/launch.json").read_text())["name"] == "attention"


def test_a_bundle_takes_what_was_tuned(cli):
    cli.environment["WAVESMITH_CACHE_DIR"] = str(Path(__file__).parents[1] / "fixtures/format-1")
    words = [*COMPILE[:2], "--shape", "64x1024x4096", "--out-dtype", "bf16", "--no-cache"]
    words += ["--target", "sm_90a", "--emit", "bundle"]
    report = cli.json(*words, "--tuned-on", "sim:sm_90a")
    assert any(name.startswith("m <= 1024") and "band=77" in name for name in report["variants"])
    assert "sim:gfx942 is gfx942" in cli.refusal(*words, "--tuned-on", "sim:gfx942")


def test_a_bundle_that_cannot_be_made_changes_nothing(cli):
    words = [*COMPILE, "--emit", "bundle", "--config", "tile_m=64 tile_n=64", "--target"]
    cli.environment |= {"PATH": "", "CUDA_VISIBLE_DEVICES": ""}
    assert "no ptxas on the PATH" in cli.refusal(*words, "sm_90a")
    (cli.folder / "out").write_text("an earlier result")
    assert 'cannot make the folder "out"' in cli.refusal(*words, "gfx942")
