"""`tune gemm`, and what `bench gemm` makes of its winners."""

import json

import pytest

SHAPES = ["gemm", "--shapes", "shapes.csv"]
SIMULATED = [*SHAPES, "--device", "sim:gfx950"]


@pytest.fixture
def tuning_file(cli):
    (cli.folder / "shapes.csv").write_text("K;n;M\n128;80;24\n")
    cli.environment["WAVESMITH_CACHE_DIR"] = str(cli.folder)
    return cli.folder / "tuning.json"


def test_winners_are_stored_and_used_only_from_a_gpu(cli, device, tuning_file):
    report = cli.json("tune", *SHAPES, "--device", device, "--candidates", 3)
    (row,) = report["rows"]
    assert len(row["candidates"]) == 3
    assert row["candidates"][0]["configuration"] == row["model"]["configuration"]
    on_gpu = not report["simulated"]
    assert (row["tuned"], tuning_file.exists()) == (on_gpu, on_gpu)
    assert report["stored_in"] == (str(tuning_file) if on_gpu else None)
    (again,) = cli.json("bench", *SHAPES, "--device", device)["rows"]
    assert (again["tuned"], again["ours"]["configuration"]) == (on_gpu, row["ours"]["configuration"])


def test_bench_gives_a_stored_winner_beside_the_models_choice(cli, tuning_file):
    chip = "gfx950, simulated on the CPU (gfx950, 256 units)"
    product = "gemm 24x80x128 batches=1 a=bf16,n,align16,run8 b=bf16,t,align16,run8 c=bf16,n,align16,run8"
    tuning_file.write_text(json.dumps({"format": 1, "chips": {chip: {product: "tile_m=128 tile_n=256"}}}))
    (row,) = cli.json("bench", *SIMULATED)["rows"]
    assert row["tuned"]
    assert row["ours"]["configuration"]["tile_n"] == 256
    assert row["model"]["configuration"]["tile_n"] < 256


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"format": 1, "chi', "is damaged"),
        ('{"format": 7}', "has format 7"),
        ('{"format": 1, "chips": {"a": {"b": ""}, "a": {}}}', 'is damaged: it has the key "a" twice'),
    ],
)
def test_a_bad_tuning_file_stops_tuning_but_no_product(cli, tuning_file, text, cause):
    tuning_file.write_text(text)
    for command in ["tune", "bench"]:
        assert f'"{tuning_file}" {cause}' in cli.refusal(command, *SIMULATED)
    done = cli.run("gemm", "--shape", "8x8x8", "--device", "sim:gfx950", "--verify")
    assert f'"{tuning_file}" {cause}' in done.stderr


@pytest.mark.usefixtures("tuning_file")
def test_swiglu_and_both_kinds_of_fp8_sums(cli, device):
    fp8 = "e4m3fnuz" if device in ["sim:gfx942", "hip"] else "e4m3"
    for words in [["--epilogue", "swiglu"], ["--dtype", fp8], ["--dtype", fp8, "--fast-fp8-sums"]]:
        if device == "hip" and fp8 in words:
            continue  # Which family it has depends on the card.
        report = cli.json("bench", *SHAPES, "--device", device, *words)
        assert (report["epilogue"] == "swiglu", report["fast_fp8_sums"]) == (
            "swiglu" in words,
            len(words) == 3,
        )
        assert (report["rows"][0]["ratio"] is None) == (report["baseline"] is None)


def test_a_wrong_swiglu_is_caught(faulty_cli):
    """Its GEMM ignores the epilogue."""
    (faulty_cli.folder / "shapes.csv").write_text("m,n,k\n8,16,32\n")
    done = faulty_cli.run("bench", *SIMULATED, "--epilogue", "swiglu", status=1)
    assert '"gemm" gives a wrong result' in done.stderr


@pytest.mark.usefixtures("tuning_file")
def test_options_that_make_no_sense(cli):
    assert "takes none of its options" in cli.refusal("bench", *SIMULATED, "--tune", "--stages", 2)
    assert "needs an fp8 --dtype" in cli.refusal("tune", *SIMULATED, "--fast-fp8-sums")
    assert "1 to 256 candidates" in cli.refusal("tune", *SIMULATED, "--candidates", 0)
    (cli.folder / "shapes.csv").write_text("m,n,k\n8,15,32\n")
    message = cli.refusal("tune", *SIMULATED, "--epilogue", "swiglu")
    assert 'shapes.csv:2: with a gated epilogue, axis "n" of "b" must be even' in message
