"""`compile gemm`."""

import shutil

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
