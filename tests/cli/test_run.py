"""`run`."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

CHIPS = ["gfx942", "gfx950"]


@pytest.fixture(scope="module")
def code_objects(tmp_path_factory):
    folder = tmp_path_factory.mktemp("code_objects")
    source = Path(__file__).with_name("run_kernels.ll")
    for chip in CHIPS:
        subprocess.run(["llc-22", f"-mcpu={chip}", "-filetype=obj", source, "-o", folder / "k.o"], check=True)
        subprocess.run(["ld.lld-22", "-shared", folder / "k.o", "-o", folder / chip], check=True)
    return {chip: (folder / chip).read_bytes() for chip in CHIPS}


@pytest.fixture
def cli(cli, code_objects):
    """With k.hsaco, for gfx950; a.npy, 64 bytes that count up; and out.npy, 128 words of 0."""
    (cli.folder / "k.hsaco").write_bytes(code_objects["gfx950"])
    np.save(cli.folder / "a.npy", np.arange(64, dtype=np.uint8))
    np.save(cli.folder / "out.npy", np.zeros(128, np.int32))
    return cli


def launch(kernel, *arguments, file="k.hsaco", grid="1,1,1", block=64, device="emu:gfx950"):
    words = [word for argument in arguments for word in ("--arg", argument)]
    return ["run", "--kernel", kernel, "--grid", grid, "--block", block, "--device", device, *words, file]


COPY = ["copy", "in:a.npy", "inout:out.npy"]


@pytest.mark.parametrize("chip", CHIPS)
def test_auto_takes_a_device_that_can_run_the_file(cli, code_objects, chip):
    (cli.folder / "k.hsaco").write_bytes(code_objects[chip])
    done = cli.run(*launch(*COPY, device="auto"), "--check")
    assert f"auto took emu:{chip}" in done.stderr
    assert "no findings" in done.stdout
    assert np.load(cli.folder / "out.npy").tobytes() == bytes(range(64)) + bytes(448)


@pytest.mark.parametrize(
    "dtype",
    [
        *["f2", ">f4", "c8", "V2", "S4", "U2", "M8[ns]", "f16", "?"],
        [("x", "u1"), (("a title", "y"), [("z", "u1", (3,))]), ("it's", "i2", 2)],
    ],
    ids=str,
)
@pytest.mark.parametrize(("order", "version"), [("C", (1, 0)), ("F", (3, 0))])
def test_arrays_pass_as_raw_bytes_and_keep_their_header(cli, dtype, order, version):
    shape = (2, 32 // np.dtype(dtype).itemsize)
    for name, data in [("a.npy", bytes(range(64))), ("out.npy", bytes(64))]:
        with (cli.folder / name).open("wb") as file:
            np.lib.format.write_array(file, np.frombuffer(data, dtype).reshape(shape, order=order), version)
    cli.run(*launch(*COPY))
    assert cli.files()["out.npy"] == cli.files()["a.npy"]


def test_only_inout_files_are_written(cli):
    before = cli.files()
    assert cli.json(*launch("copy", "in:a.npy", "in:out.npy"))["outputs"] == []
    assert cli.files() == before


@pytest.mark.parametrize(
    "numbers", [(-(2**31), 2**63 - 1, -0.0), (2**31 - 1, -(2**63), 0.1), (0, 0, -np.inf)]
)
def test_numbers_and_null(cli, numbers):
    np.save(cli.folder / "out.npy", np.ones(4, np.int64))
    a, b, c = numbers
    cli.run(*launch("echo", f"i32:{a}", f"i64:{b}", f"f32:{c}", "null", "inout:out.npy", block=1))
    assert list(np.load(cli.folder / "out.npy")) == [a % 2**32, b, np.float32(c).view(np.uint32), 0]


@pytest.mark.parametrize(("grid", "sizes"), [("3,2,4", [3, 2, 4]), ("2", [2, 1, 1]), ("0,1,1", [0, 1, 1])])
def test_the_grid_counts_blocks(cli, grid, sizes):
    np.save(cli.folder / "out.npy", np.zeros((4, 4, 4), np.int32))
    report = cli.json(*launch("census", "inout:out.npy", grid=grid, block=96), "--seed", 3, "--resident", 2)
    wanted = np.zeros((4, 4, 4))
    wanted[: sizes[2], : sizes[1], : sizes[0]] = 96
    np.testing.assert_array_equal(np.load(cli.folder / "out.npy"), wanted)
    assert (
        report.items() >= {"grid": sizes, "block": [96, 1, 1], "outputs": ["out.npy"], "check": None}.items()
    )


def test_shared_memory(cli):
    cli.run(*launch("swap", "inout:out.npy", "i32:1", block=128), "--shared", 512, "--check")
    np.testing.assert_array_equal(np.load(cli.folder / "out.npy"), np.arange(128) ^ 64)


def test_a_finding_names_its_instructions_and_saves_nothing(cli):
    before = cli.files()
    racy = launch("swap", "inout:out.npy", "i32:0", block=128)
    report = cli.json(*racy, "--shared", 512, "--check", status=1)
    (race,) = [finding for finding in report["check"]["findings"] if finding["kind"] == "race"]
    assert any("ds_write_b32" in event["instruction"] for event in race["events"])
    assert report["outputs"] == []
    assert cli.files() == before


@pytest.mark.parametrize("options", [[], ["--check"]])
@pytest.mark.parametrize("source", ["null", "in:a.npy"])
def test_a_fault_saves_nothing(cli, source, options):
    before = cli.files()
    done = cli.run(*launch("copy", source, "inout:out.npy", block=128), *options, status=1)
    assert "global_load_ubyte" in done.stderr
    assert cli.files() == before


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (launch("paste"), "census"),
        (launch("copy", "in:a.npy"), "takes 2 arguments"),
        (launch(*COPY, "null"), "takes 2 arguments"),
        (launch("copy", "i64:0", "null"), "is a pointer"),
        (launch("swap", "null", "i64:1"), "4 bytes"),
        (launch("swap", "null", "in:a.npy"), "not a pointer"),
        (launch("copy", "inout:out.npy", "inout:./out.npy"), "inout twice"),
        (launch("copy", "in:missing.npy", "null"), "missing.npy"),
        (launch("copy", "in:k.hsaco", "null"), "not a .npy file"),
        (launch("copy", "out:out.npy", "null"), "--arg takes"),
        *[
            (launch("swap", "null", number), "not a decimal number")
            for number in ["i32:", "i32:1.5", "i32:2147483648", f"i64:{2**63}", "f32:1e39", "f32:1,5"]
        ],
        *[(launch(*COPY, grid=grid), "--grid takes") for grid in ["", "1,,1", "1,1,1,1", "-1", "1.0"]],
        (launch(*COPY, grid=f"{2**40}"), "cannot run a grid"),
        (launch(*COPY, block=0), "1 to 1024 threads"),
        (launch(*COPY, block=1025), "1 to 1024 threads"),
        ([*launch(*COPY), "--shared", 200000], "shared memory"),
        (launch(*COPY, device="emu:gfx942"), "is for gfx950"),
        (launch(*COPY, device="sim:gfx950"), "Use emu:gfx950"),
        (launch(*COPY, file="missing.hsaco"), "missing.hsaco"),
        (launch(*COPY, file="a.npy"), '"a.npy": '),
        (launch(*COPY, file="/dev/zero"), "256 MiB"),
    ],
)
def test_a_wrong_request(cli, words, cause):
    assert cause in cli.refusal(*words)


def test_arrays_that_cannot_be_passed(cli):
    path = cli.folder / "out.npy"
    whole = path.read_bytes()
    for content, cause in [(whole[:-1], "truncated"), (whole + b"0", "too long"), (b"", "empty")]:
        path.write_bytes(content)
        assert cause in cli.refusal(*launch(*COPY))
    np.save(path, np.array([None]), allow_pickle=True)
    assert "not plain bytes" in cli.refusal(*launch(*COPY))
    path.unlink()
    os.mkfifo(path)
    assert "ordinary file" in cli.refusal(*launch(*COPY))


@pytest.mark.parametrize("kept", [0, 0.01, 0.1, 0.5, 0.7])
def test_a_truncated_code_object(cli, code_objects, kept):
    whole = code_objects["gfx950"]
    (cli.folder / "k.hsaco").write_bytes(whole[: int(len(whole) * kept)])
    assert '"k.hsaco": ' in cli.refusal(*launch(*COPY))
