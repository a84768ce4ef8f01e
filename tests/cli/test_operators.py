"""`ops`, `verify`, `compile`, `bench` and `tune`, for every operator in the registry."""

import json
import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
LISTING = subprocess.check_output(
    [os.environ.get("WAVESMITH_PROGRAM", ROOT / "build/wavesmith"), "ops", "--json"]
)
OPERATORS = {entry["name"]: entry for entry in json.loads(LISTING)["operators"]}
SIMULATORS = ["sim:gfx942", "sim:gfx950", "sim:sm_90a"]
SIMULATED = ["--device", "sim:gfx950"]
every_operator = pytest.mark.parametrize("name", OPERATORS)


def first_shape(name):
    settings = dict(word.split("=") for word in OPERATORS[name]["samples"][0].split())
    return {axis: settings[axis] for axis in OPERATORS[name]["shape"]}


def test_the_list_has_each_signature(cli):
    assert OPERATORS.keys() >= {"gemm", "attention", "paged_attention", "rms_norm", "softmax", "rope"}
    text = cli.run("ops").stdout
    assert all(f"{name}: {entry['description']}" in text for name, entry in OPERATORS.items())
    assert "q[batch, heads, queries, head_dim]" in text


@every_operator
def test_one_operator_in_full(cli, name):
    assert cli.json("ops", name) == {"operators": [OPERATORS[name]]}
    text = cli.run("ops", name).stdout
    assert all(f"`{argument['name']}`" in text for argument in OPERATORS[name]["arguments"])


def test_the_reference_page_is_current(cli):
    page = (ROOT / "docs/operators.md").read_text(encoding="utf-8")
    assert page == cli.run("ops", "--markdown").stdout, "run: wavesmith ops --markdown > docs/operators.md"


def test_a_sample_that_the_chip_lacks_a_feature_for_is_named_and_skipped(cli):
    chips = OPERATORS["gemm"]["chips"]
    assert ("mx_products" in chips["gfx942"], "mx_products" in chips["gfx950"]) == (True, False)
    report = cli.json("verify", "gemm", "--device", "sim:gfx942")
    assert report["skipped"] == chips["gfx942"].count("needs") > 0


# tests/operators runs every sample on every device, so here the simulators are dealt out in turn.
@pytest.mark.parametrize(
    ("name", "simulator"), [(name, SIMULATORS[i % len(SIMULATORS)]) for i, name in enumerate(OPERATORS)]
)
def test_verify_runs_the_samples(cli, name, simulator):
    report = cli.json("verify", name, "--device", simulator, "--check")
    assert report["passed"]
    assert len(report["cases"]) + report["skipped"] == len(OPERATORS[name]["samples"])
    for case in report["cases"]:
        assert case["settings"] in OPERATORS[name]["samples"]
        assert case["check"]["passed"]
        assert case["verification"]["compared"] > 0


@pytest.mark.parametrize("name", ["rope", "softmax"])
def test_an_operator_that_writes_nothing_fails(faulty_cli, name):
    report = faulty_cli.json("verify", name, *SIMULATED, status=1)
    assert not report["passed"]
    assert report["cases"][0]["verification"]["first_wrong"]["output"] == "y"
    assert "gives a wrong result" in faulty_cli.run("bench", name, *SIMULATED, status=1).stderr


def test_verify_reports_a_race_and_compares_nothing(racy_cli):
    (case,) = racy_cli.json("verify", "gemm", "--shape", "64x64x1024", "--check", *SIMULATED, status=1)[
        "cases"
    ]
    assert (case["check"]["passed"], case["verification"]) == (False, None)


@every_operator
def test_flags_and_settings_give_the_same_call(cli, name):
    sample = OPERATORS[name]["samples"][-1]
    words = ["compile", name, "--target", "gfx950"]
    own = {
        word.split()[0]
        for word in cli.run(*words[:2], "--help").stdout.split("Arguments of")[1].split("\n  ")
    }
    flags, rest = [], []
    for setting in sample.split():
        axis, value = setting.split("=")
        flag = "--" + axis.replace("_", "-")
        if own & {flag, flag + "{1}"}:
            flags.append(f"{flag}={value}")
        else:
            rest.append(setting)
    assert flags
    by_flags, by_set = cli.json(*words, *flags, "--set", " ".join(rest)), cli.json(*words, "--set", sample)
    assert set(by_flags["settings"].split()) == set(by_set["settings"].split()) >= set(sample.split())


def test_flags_give_axes_types_tensors_attributes_and_the_configuration(cli):
    words = "verify layer_norm --shape 3x40 --dtype f16 --weight=f32 --bias --residual --sum --epsilon 0.5"
    (case,) = cli.json(*words.split(), "--config", "threads_per_row=2", *SIMULATED)["cases"]
    assert case["shape"] == {"rows": 3, "columns": 40}
    assert (case["dtype"], case["weight_dtype"], case["bias_dtype"]) == ("f16", "f32", "f32")
    assert case["configuration"]["threads_per_row"] == 2
    assert case["verification"]["compared"] == 2 * 3 * 40


def test_part_of_a_shape_stands_on_the_first_sample(cli):
    (case,) = cli.json("verify", "paged_attention", "--head-dim", 8, "--causal=0", *SIMULATED)["cases"]
    assert (case["shape"]["head_dim"], case["causal"]) == (8, False)
    assert case["shape"]["pages"] == int(first_shape("paged_attention")["pages"])


@every_operator
def test_compile_saves_a_bundle(cli, name):
    report = cli.json("compile", name, "--target", "gfx942", "--emit", "bundle", "-o", "out")
    assert report["kernel"] in report["kernels"]
    assert report["resources"]["registers"] > 0
    manifest = json.loads((cli.folder / "out/launch.json").read_text())
    assert manifest["name"] == name
    assert report["output_bytes"] == sum(path.stat().st_size for path in (cli.folder / "out").iterdir())


def test_compile_takes_any_kernel_of_the_plan(cli):
    words = ["compile", "paged_attention", "--target", "gfx950", "--emit", "ir", "-o", "out"]
    last = cli.json(*words)["kernels"][-1]
    assert last.encode() not in cli.files()["out"]
    assert cli.json(*words, "--kernel", last)["kernel"] == last
    assert last.encode() in cli.files()["out"]


@every_operator
def test_bench_reads_a_column_for_each_axis_of_the_shape(cli, name):
    shape = first_shape(name)
    (cli.folder / "s.csv").write_text(f"{','.join(shape)}\n{','.join(shape.values())}\n")
    (row,) = cli.json("bench", name, "--shapes", "s.csv", *SIMULATED)["rows"]
    assert set(row["settings"].split()) >= {f"{axis}={size}" for axis, size in shape.items()}
    assert row["microseconds"] > 0
    assert row["gigabytes_per_second"] > 0


def test_bench_counts_bytes_and_searches_a_list_of_configurations(cli):
    words = ["bench", "softmax", "--shape", "3x64", "--config", "threads_per_row=4,threads_per_row=8"]
    (row,) = cli.json(*words, *SIMULATED)["rows"]
    assert row["gigabytes_per_second"] * row["microseconds"] * 1e3 == pytest.approx(2 * 3 * 64 * 2)
    assert [timing["configuration"]["threads_per_row"] for timing in row["candidates"]] == [4, 8]


@every_operator
def test_tune_starts_from_the_usual_configuration(cli, name):
    cli.environment["WAVESMITH_CACHE_DIR"] = str(cli.folder)
    report = cli.json("tune", name, "--candidates", 2, *SIMULATED)
    (row,) = report["rows"]
    assert 1 <= len(row["candidates"]) <= 2
    assert row["candidates"][0]["configuration"] == row["model"]["configuration"]
    assert (report["stored_in"], (cli.folder / "tuning.json").exists()) == (None, False)
