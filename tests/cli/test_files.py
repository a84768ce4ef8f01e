"""The .npy files that `gemm` reads and refuses, and how it writes its own."""

import os
import resource
import signal
import struct

import numpy as np
import pytest
from numpy.testing import assert_array_equal

DTYPES = [
    "?",
    "i1",
    "u1",
    *(order + code for order in "<>" for code in ["i2", "i4", "i8", "u2", "u4", "u8", "f2", "f4", "f8"]),
]
GEMM = ["gemm", "a.npy", "b.npy", "--device", "sim:gfx950"]


def npy_with_header(text, data=b""):
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(text)) + text.encode() + data


@pytest.fixture
def saved(cli):
    """Good inputs, of which a test spoils a.npy."""
    cli.save(np.ones((2, 3), np.float32), np.ones((3, 4), np.float32))
    return cli.folder / "a.npy"


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype(cli, dtype):
    values = {"b": [0, 1, 1, 0], "i": [-128, 127, -1, 2], "u": [255, 128, 0, 2], "f": [-1.5, 0.25, 384, 2]}
    a = np.array(values[np.dtype(dtype).kind], dtype).reshape(2, 2)
    output = np.float32 if dtype[1:] in ("f2", "f4") else np.float64
    assert_array_equal(cli.multiply(a, np.eye(2, dtype=dtype)), a.astype(output), strict=True)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_every_version(cli, saved, integers, version):
    a = integers(2, 3)
    with saved.open("wb") as file:
        np.lib.format.write_array(file, a, version)
    assert_array_equal(cli.multiply_saved(), a @ np.ones((3, 4)))


def test_headers_of_other_writers(cli, saved):
    saved.write_bytes(npy_with_header('{"shape":(1L,3L),"fortran_order":False,"descr":"u1"}', b"\1\2\3"))
    assert_array_equal(cli.multiply_saved(), [[6, 6, 6, 6]])


def test_a_missing_file(cli, saved):
    saved.unlink()
    assert '"a.npy": No such file' in cli.refusal_of_saved()
    saved.mkdir()
    assert '"a.npy": Is a directory' in cli.refusal_of_saved()


@pytest.mark.parametrize("length", [3, 7, 9, 60, 128, 151])
def test_a_truncated_file(cli, saved, length):
    saved.write_bytes(saved.read_bytes()[:length])
    assert '"a.npy" is truncated' in cli.refusal_of_saved()


def test_an_over_long_file(cli, saved):
    saved.write_bytes(saved.read_bytes() + b"\0")
    assert '"a.npy" is too long' in cli.refusal_of_saved()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"1,2,3\n4,5,6\n", "not a .npy file"),
        (b"PK\3\4", ".npz"),
        (b"\x93NUMPY\4\0", "version 4.0"),
        (b"\x93NUMPY\2\0\xff\xff\xff\xff", "header of 4294967295 bytes"),
        (npy_with_header("{'descr': '<f4', 'shape': (2, 3)}"), "damaged"),
        (npy_with_header("{'descr': '<f4"), "damaged"),
        (npy_with_header("{'descr': '<f4', 'fortran_order': False, 'shape': (-2, 3)}"), "whole numbers"),
        (npy_with_header(f"{{'descr': '<f4', 'fortran_order': False, 'shape': ({2**62}, 3)}}"), "too large"),
        (npy_with_header(f"{{'descr': '<f4', 'fortran_order': False, 'shape': ({2**45}, 3)}}"), "at most"),
    ],
)
def test_what_is_no_npy_file(cli, saved, content, cause):
    saved.write_bytes(content)
    assert cause in cli.refusal_of_saved()


@pytest.mark.parametrize(
    ("dtype", "cause"),
    [("c8", "complex"), ("O", "object"), ("i4,f4", "structured"), ("U2", "text"), ("V2", "bfloat16")],
)
def test_an_unsupported_dtype(cli, saved, dtype, cause):
    np.save(saved, np.zeros((2, 3), dtype))
    message = cli.refusal_of_saved()
    assert "unsupported dtype" in message
    assert cause in message


def test_escape_codes_in_a_header_do_not_reach_the_terminal(cli, saved):
    saved.write_bytes(npy_with_header("{'descr': '\x1b[2J', 'fortran_order': False, 'shape': (2, 3)}"))
    message = cli.refusal_of_saved()
    assert "unsupported dtype" in message
    assert "\x1b" not in message


@pytest.mark.parametrize(
    ("a", "b", "cause"),
    [
        ((2, 3), (4, 5), 'axis "k" of "b" must be 3, and it is 4.'),
        ((2, 2, 3), (3, 3, 4), 'axis "batch" of "b" must be 2, and it is 3.'),
        ((2, 3), (3,), '"b" must have 2 or 3 axes, [batch, k, n]; it has 1.'),
        ((), (3, 4), '"a" must have 1 to 3 axes, [batch, m, k]; it has 0.'),
        ((2, 3), (1, 1, 3, 4), '"b" must have 2 or 3 axes, [batch, k, n]; it has 4.'),
    ],
)
def test_mismatched_shapes(cli, a, b, cause):
    cli.save(np.ones(a), np.ones(b))
    message = cli.refusal_of_saved()
    assert cause in message
    assert f'"b" is the file "b.npy", of shape {b}.' in message


@pytest.mark.usefixtures("saved")
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--dtype i32", '"a" must hold bf16, '),
        ("--dtype u8", "u8"),
        ("--out-dtype e4m3", '"c" must hold bf16, f16, f32, f64 or i32, not e4m3.'),
        ("--bias", '"bias" must be a tensor'),
        ("--beta 1", 'the old content of "c"'),
    ],
)
def test_options_that_the_files_cannot_serve(cli, options, cause):
    assert cause in cli.refusal_of_saved(*options.split())


def test_small_files_whose_product_is_too_large(cli):
    cli.save(np.ones((2**29, 0), bool), np.ones((0, 2**29), bool))
    assert "too large for memory" in cli.refusal_of_saved()


@pytest.mark.usefixtures("saved")
@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("absent/c.npy", "No such file"),
        (".", "Is a directory"),
        ("a.npy/c", "Not a directory"),
        ("", "empty"),
    ],
)
def test_an_output_that_cannot_be_written(cli, path, cause):
    assert cause in cli.refusal(*GEMM, "-o", path)


@pytest.mark.usefixtures("saved")
def test_a_write_that_fails_half_way_keeps_the_old_file(cli):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (130, 130))

    (cli.folder / "c.npy").write_text("an earlier result")
    assert "File too large" in cli.refusal(*GEMM, "-o", "c.npy", preexec_fn=limit_file_size)


def test_the_output_may_replace_an_input_through_a_link(cli, saved):
    saved.chmod(0o600)
    (cli.folder / "link").symlink_to("a.npy")
    cli.run(*GEMM, "-o", "link")
    assert_array_equal(np.load(saved), np.full((2, 4), 3))
    assert (cli.folder / "link").is_symlink()
    assert saved.stat().st_mode & 0o777 == 0o600
    assert sorted(cli.files()) == ["a.npy", "b.npy", "link"]


@pytest.mark.usefixtures("saved")
def test_a_pipe_is_written_and_not_replaced(cli):
    pipe = cli.folder / "pipe"
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        cli.run(*GEMM, "-o", "pipe")
        assert reader.read().startswith(b"\x93NUMPY")
    assert pipe.is_fifo()


@pytest.mark.usefixtures("saved")
@pytest.mark.parametrize(
    ("path", "shown"),
    [(b"123", "123"), (b"null", "null"), ('{é} "\n'.encode(), '{é} "\n'), (b"\xff.npy", "\ufffd.npy")],
)
def test_paths_stay_text_in_json(cli, path, shown):
    assert cli.json(*GEMM, "-o", path)["output"] == shown
    assert (cli.folder / os.fsdecode(path)).exists()
