"""--verify and the benchmark's check pass right products, and fail wrong ones with status 1."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

SIMULATED = ["--device", "sim:gfx950"]


def test_nan_and_infinity_spread_as_in_numpy(cli, device):
    a = np.array([[np.nan, 1], [np.inf, 1], [np.inf, -np.inf], [1, 2]])
    b = np.array([[1, 0, -1], [1, 1, 1]])
    expected = [[np.nan] * 3, [np.inf, np.nan, -np.inf], [np.nan, np.nan, -np.inf], [3, 2, 1]]
    assert_array_equal(cli.multiply(a, b, "--verify", device=device), expected)


@pytest.mark.parametrize(
    ("value", "output", "product"), [(1e30, "f32", np.inf), (300, "f16", np.inf), (1e-30, "f32", 0)]
)
def test_results_beyond_the_outputs_range_pass(cli, value, output, product):
    assert (
        cli.multiply([[value]], [[value]], "--verify", "--dtype", "bf16", "--out-dtype", output).item()
        == product
    )


@pytest.mark.parametrize("output", ["f32", "bf16"])
@pytest.mark.parametrize("k", [64, 4096, 65536])
def test_a_dropped_k_step_fails(faulty_cli, k, output):
    words = ["gemm", "--shape", f"8x8x{k}", "--verify", "--out-dtype", output, "-o", "c.npy", *SIMULATED]
    assert faulty_cli.json(*words)["verification"]["passed"]
    earlier = faulty_cli.files()

    faulty_cli.environment["FAULT"] = "drops-a-k-step"
    report = faulty_cli.json(*words, status=1)
    assert not report["verification"]["passed"]
    assert report["output"] is None
    assert faulty_cli.files() == earlier


def test_a_missed_element_is_named(faulty_cli):
    faulty_cli.environment["FAULT"] = "misses-the-last-element"
    text = faulty_cli.run("gemm", "--shape", "5x7x3", "--verify", *SIMULATED, status=1).stdout
    assert "1 wrong among all 35 elements" in text
    assert 'element (0, 4, 6) of "c" is' in text


def test_a_sample_says_so_and_takes_the_last_element(faulty_cli):
    faulty_cli.environment["FAULT"] = "misses-the-last-element"
    text = faulty_cli.run("gemm", "--shape", "5000x5001x1", "--verify", *SIMULATED, status=1).stdout
    assert "of 25005000 elements" in text
    assert 'element (0, 4999, 5000) of "c" is' in text


def test_a_kernels_fault_is_status_1(faulty_cli):
    faulty_cli.environment["FAULT"] = "crash"
    assert "faulted" in faulty_cli.run("gemm", "--shape", "1x1x1", "-o", "c.npy", *SIMULATED, status=1).stderr
    assert faulty_cli.files() == {}


@pytest.mark.parametrize(
    ("fault", "shape", "message"),
    [
        ("drops-a-k-step", "8,8,28672", "and should be"),
        ("misses-the-last-element", "500,600,1", "element (0, 499, 599)"),
        # The reference compares a sample of this one, which leaves the element out.
        ("misses-an-inner-element", "3000,3000,1", 'element 3001 of "c" is NaN'),
    ],
)
def test_bench_times_no_wrong_product(faulty_cli, fault, shape, message):
    (faulty_cli.folder / "shapes.csv").write_text(f"m,n,k\n{shape}\n")
    words = ["bench", "gemm", "--shapes", "shapes.csv", *SIMULATED]
    if fault != "misses-an-inner-element":  # The simulator would take long to time it.
        faulty_cli.run(*words)
    faulty_cli.environment["FAULT"] = fault
    done = faulty_cli.run(*words, status=1)
    assert message in done.stderr
    assert done.stdout == ""
