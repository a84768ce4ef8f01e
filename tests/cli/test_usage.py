"""Help, bad usage, `devices`, and what `gemm` reports."""

import pytest


@pytest.mark.parametrize(
    ("command", "word"),
    [
        ("", "Exit status"),
        ("devices", "--json"),
        ("gemm", "--verify"),
        ("compile gemm", "--emit"),
        ("verify rope", "--rotary-dim"),
        ("tune", "paged_attention"),
        ("run", "--kernel"),
        ("bench gemm", "--shapes"),
        ("layout", "--instruction"),
    ],
)
def test_help(cli, command, word):
    assert word in cli.run(*command.split(), "--help").stdout


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "a command is needed"),
        ("compile", "must be followed by an operator: append_kv, attention, "),
        ("verify multiply", "must be followed by an operator"),
        ("ops multiply", "multiply"),
        ("devices ops", "ops"),
        ("multiply", "multiply"),
        ("devices --fast", "--fast"),
        ("gemm", "2 input files"),
        ("gemm a.npy -o c.npy", "2 input files"),
        ("gemm a.npy b.npy", "needs -o"),
        ("gemm a.npy b.npy --shape 1x1x1", "one or the other"),
        ("gemm --shape 1x1x1 --fast", "--fast"),
        ("gemm --shape 1x1x1 --dtype i32", "i32"),
        ("gemm --shape 1x1x1 --out-dtype e4m3", "e4m3"),
        ("gemm --shape 1x1x1 --schedule best", "stream-k"),
        ("gemm --shape 1x1x1 --blocks -1", "--blocks takes a whole number"),
        ("gemm --shape 1x1x1 --stages 99999999999", "--stages takes a whole number"),
        ("gemm --shape 1x1x1 --seed -1", "--seed takes a whole number"),
        ("gemm --shape 1x1x1 --tile 128", "--tile takes MxN"),
        ("gemm --shape 1x1x1 --device tpu", '"tpu" is not a device'),
        ("gemm --shape 1x1x1 --device sim:gfx908", "gfx908"),
        ("compile gemm --shape 1x1x1", "--target"),
        ("compile gemm --target sm_75 --shape 1x1x1", "sm_75"),
        ("compile gemm --target gfx950 --shape 1x1x1 --layout xy", "xy"),
        ("compile gemm --target gfx950 --kernel other", "It has gemm"),
        ("bench gemm --group large", "--shapes"),
        ("bench gemm --shapes a.csv --shape 1x1x1", "not both"),
        ("verify rope --shape 4x4", "--shape takes TOKENSxHEADSxHEAD_DIM"),
        ("verify rope --set speed=1", "is not a setting"),
        ("verify rope --config speed=1", "speed=1"),
        ("verify rope --scaling cubic", '"scaling" must be one of'),
        ("verify rms_norm --dtype f64", '"x" must hold'),
        ("verify rms_norm --rows -1", '"rows"'),
    ],
)
def test_bad_usage(cli, words, cause):
    assert cause in cli.refusal(*words.split())


@pytest.mark.parametrize(
    "shape", ["", "8", "8x8", "8x8x8x8", "8x8x", "-8x8x8", "8x-8x8", "8x8x1.5", "8,8,8", f"1x1x{2**63}"]
)
def test_a_malformed_shape(cli, shape):
    assert "--shape takes MxNxK" in cli.refusal("gemm", "--shape", shape)


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ("10000000x10000000x1", "memory"),
        (f"{2**32}x{2**32}x{2**32}", "2^63 elements"),
        (f"1x1x{2**40}", "at most"),
    ],
)
def test_a_shape_that_is_too_large(cli, device, shape, cause):
    assert cause in cli.refusal("gemm", "--shape", shape, "-o", "c.npy", "--device", device)


def test_a_kernel_that_the_chip_cannot_run(cli, device):
    message = cli.refusal(
        "gemm", "--shape", "512x512x512", "--tile", "128x128", "--stages", 16, "--device", device
    )
    assert "shared memory" in message


def test_cuda_has_no_seed(cli, cuda):
    assert "steer a simulator" in cli.refusal("gemm", "--shape", "1x1x1", "--seed", 1, "--device", cuda)


def test_devices(cli):
    report = cli.json("devices")
    available = {device["name"]: device["target"] for device in report["devices"] if device["available"]}
    assert (
        available.items() >= {"sim:gfx942": "gfx942", "sim:gfx950": "gfx950", "sim:sm_90a": "sm_90a"}.items()
    )
    assert report["auto"] in available
    text = cli.run("devices").stdout
    assert all(device["description"] in text for device in report["devices"])


def test_auto_says_which_device_it_took(cli):
    assert f"auto took {cli.json('devices')['auto']}" in cli.run("gemm", "--shape", "1x1x1").stderr


def test_gemm_reports_what_ran(cli):
    report = cli.json(
        "gemm", "--shape", "3x5x7", "--verify", "--device", "sim:gfx942", "--tile", "64x128", "--stages", 2
    )
    assert report["device"] == "sim:gfx942"
    assert report["shape"] == {"m": 3, "n": 5, "k": 7, "batches": 1}
    assert (report["dtype"], report["out_dtype"], report["output"]) == ("bf16", "f32", None)
    assert report["configuration"].items() >= {"tile_m": 64, "tile_n": 128, "stages": 2}.items()
    assert report["verification"].items() >= {"passed": True, "elements": 15, "compared": 15}.items()
