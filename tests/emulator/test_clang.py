"""Clang's kernels give the host's answers on the emulator."""

import ctypes
import functools
import subprocess

import numpy as np
import pytest
from code_objects import CHIPS, HERE, IS_LONG_RUN, Launch, clang

EXACT = ["-std=c++20", "-ffp-contract=off", "-fwrapv", "-w"]


@functools.cache
def compiled(name, chip, *options):
    return clang((HERE / name).read_text(), chip, *EXACT, *options)


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    library = tmp_path_factory.mktemp("host") / "operations.so"
    source = HERE / "operations.hip"
    subprocess.run(
        ["clang-22", "-xc++", *EXACT, "-O1", "-shared", "-fPIC", source, "-lm", "-o", library], check=True
    )
    return ctypes.CDLL(library).on_the_host


def operands(count):
    """Random bits, with fields of all zeros and all ones, which make every kind of special value."""
    random = np.random.default_rng(1)
    bits = random.integers(0, 2**64, (count, 3), np.uint64)
    for _ in range(3):
        edges = np.sort(random.choice([0, 7, 10, 15, 16, 23, 26, 31, 32, 52, 55, 63], (2, count, 3)), 0)
        low, high = np.uint64(1) << edges.astype(np.uint64)
        bits = np.choose(
            random.integers(0, 4, bits.shape), [bits | high - low, bits & ~(high - low), bits, bits]
        )
    return bits


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(("kernel", "block", "blocks"), [("in_each_lane", 64, 16), ("in_each_wave", 1, 100)])
def test_arithmetic(host, chip, kernel, block, blocks):
    blocks *= 16 if IS_LONG_RUN else 1
    inputs = operands(block * blocks)
    expected = np.zeros((len(inputs), 512, 2), np.uint64)
    launch = Launch(
        compiled("operations.hip", chip), chip, kernel, [inputs, 0 * expected], str(blocks), block
    )
    host(inputs.ctypes, expected.ctypes, len(inputs))
    assert expected[0, 300, 1] != 0
    outcome = launch.attempt()
    assert outcome.status == 0, outcome.message
    found = outcome.arrays[1]
    wrong = {
        (int(expected[row, slot, 1]), int(slot)): [
            *map(hex, inputs[row]),
            hex(found[row, slot, 0]),
            hex(expected[row, slot, 0]),
        ]
        for row, slot, _ in np.argwhere(found != expected)
    }
    assert wrong == {}, "by line and slot: the operands, the emulator's result and the host's"
    launch.grid = "1"
    launch.run()


@pytest.fixture(
    params=[("gfx942", "-O2"), ("gfx950", "-O2"), ("gfx950", "-O0"), ("gfx90a", "-O2"), ("gfx90a", "-O0")],
    ids="".join,
)
def plain(request):
    chip, level = request.param
    return functools.partial(Launch, compiled("plain_kernels.hip", chip, level), chip)


def test_a_grid_of_three_axes(plain):
    z, y, x = np.indices((8, 9, 10), np.int32)
    [out] = plain("coordinates", [0 * x], "2,3,2", "5,3,4").run()
    np.testing.assert_array_equal(out, x + 100 * y + 10000 * z + 2000000)


def test_dynamic_shared_memory_and_a_wave_that_leaves_early(plain):
    x = np.arange(768, dtype=np.float32).reshape(3, 256)
    launch = plain("tree_sum", [x, np.zeros(3, np.float32)], "3", 320, 1024)
    np.testing.assert_array_equal(launch.run()[1], x.sum(1))
    launch.shared = 1020
    assert "4 bytes at offset 1020 of the block's 1020 bytes of shared memory" in launch.attempt().message


def test_atomics(plain):
    x = np.random.default_rng(2).integers(0, 256, 1024, np.uint8)
    arguments = [x, np.zeros(256, np.int32), np.zeros(4, np.int64), np.zeros(2)]
    _, bins, lowest, totals = plain("histogram", arguments, "4", 256).run()
    np.testing.assert_array_equal(bins, np.bincount(x, minlength=256))
    assert list(lowest) == [-int(x[x % 4 == i].max()) << 33 for i in range(4)]
    assert list(totals) == [x[x % 2 == i].sum() / 2 for i in range(2)]


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("mnemonic", ["s_waitcnt", "s_barrier"])
def test_a_replaced_instruction_is_reported(chip, mnemonic):
    arguments = [
        np.arange(256, dtype=np.uint8)[::-1],
        np.zeros(256, np.int32),
        np.zeros(4, np.int64),
        np.zeros(2),
    ]
    launch = Launch(compiled("plain_kernels.hip", chip, "-O2"), chip, "histogram", arguments, block=256)
    assert launch.unreported_mutants(mnemonic) == []


def test_scratch_memory_and_indexed_registers(plain):
    rows = np.random.default_rng(3).integers(-999, 999, (40, 100), np.int16)
    expected = np.sort(rows)
    expected[:, 20] = expected[:, 21]
    np.testing.assert_array_equal(plain("insertion_sort", [rows, 20], block=40).run()[0], expected)


def test_calls_and_flat_pointers(plain):
    [out] = plain("calls", [np.zeros(64, np.int32)]).run()
    assert list(out - 1000) == [[0, 3, 1, 7, 3, 13, 8, 19, 21, 29][thread % 10] for thread in range(64)]


def test_blocks_that_wait_for_each_other(plain):
    launch = plain("relay", [np.zeros(6, np.int32), np.zeros(6, np.int32), 4], "5", 1)
    outcome = launch.attempt()
    assert list(outcome.arrays[1]) == [5, 4, 3, 2, 1, 0], outcome.message
    stuck = launch.attempt("--resident", "2")
    assert stuck.status == 1
    assert "3 blocks cannot start until one of these ends" in stuck.message


STRUCT_KERNEL = """
struct Three { int a, b, c; };
extern "C" __attribute__((global)) void k(Three x, char y, int* out, const int* zeros) {
  *out = x.a + 10 * x.b + 100 * x.c + 1000 * y + zeros[3];
}"""


def test_values_of_any_size_and_raw_argument_blocks(tmp_path):
    program = Launch(clang(STRUCT_KERNEL, "gfx942"), "gfx942", "k", block=1)
    out, block = tmp_path / "out.npy", tmp_path / "block"

    def attempt(*arguments, raw=None):
        np.save(out, np.int32([0]))
        block.write_bytes(raw or b"")
        words = [word for argument in arguments for word in ("--arg", argument)]
        outcome = program.attempt("--check", *words, *(["--arg-block", block] if raw else []))
        return outcome.message or np.load(out)[0]

    three = np.int32([1, 2, 3]).tobytes()
    assert attempt(f"bytes:{three.hex()}", "bytes:04", f"inout:{out}", "zeros:16") == 4321
    assert "is a value of 12 bytes, not of 1" in attempt("bytes:04", "bytes:04", "null", "null")
    assert "pairs of hexadecimal digits" in attempt("bytes:4")
    assert attempt("4=i32:7", "12=bytes:05", f"16=inout:{out}", "24=zeros:16", raw=three + bytes(20)) == 5371
    assert "one block of 32 to 4096 bytes" in attempt(raw=three)
    assert "does not fit" in attempt("25=null", raw=bytes(32))
    assert "OFFSET=ARGUMENT" in attempt("null", raw=bytes(32))


# Each wave reads what the other wrote a hundred instructions earlier, with no barrier.
RACY_KERNEL = """
extern "C" __attribute__((global)) void k(int* out) {
  __attribute__((shared)) int shared[128];
  const int thread = __builtin_amdgcn_workitem_id_x();
  shared[thread] = thread;
  asm volatile(".rept 100\\ns_nop 0\\n.endr" ::: "memory");
  out[128 * __builtin_amdgcn_workgroup_id_x() + thread] = shared[thread ^ 64];
}"""


def test_lockstep_hides_a_race_from_the_result_but_not_from_the_checker(monkeypatch):
    wanted = np.tile(np.arange(128, dtype=np.int32) ^ 64, 8)
    program = Launch(clang(RACY_KERNEL, "gfx942"), "gfx942", "k", [np.zeros_like(wanted)], "8", 128)
    assert (program.attempt().arrays[0] != wanted).any()
    monkeypatch.setenv("WAVESMITH_LOCKSTEP", "1")
    np.testing.assert_array_equal(program.attempt().arrays[0], wanted)
    assert "race" in program.attempt("--check").kinds
