"""`bench gemm`, and the CSV files that it reads."""

import math

import pytest

BENCH = ["bench", "gemm", "--shapes", "shapes.csv"]
SIMULATED = [*BENCH, "--device", "sim:gfx950"]
SHAPES = "group,m,n,k\nsmall,8,16,24\nodd,3,5,7\nsmall,40,24,72\n"


def write_shapes(cli, text):
    (cli.folder / "shapes.csv").write_bytes(text if isinstance(text, bytes) else text.encode())


def shapes_in(report):
    return [(row["group"], *(row["shape"][size] for size in "mnk")) for row in report["rows"]]


@pytest.mark.parametrize("layout", ["nt", "nn", "tn", "tt"])
def test_rows_and_geometric_means(cli, device, layout):
    write_shapes(cli, SHAPES)
    report = cli.json(*BENCH, "--device", device, "--layout", layout)
    assert shapes_in(report) == [("small", 8, 16, 24), ("odd", 3, 5, 7), ("small", 40, 24, 72)]
    assert (report["dtype"], report["out_dtype"], report["layout"]) == ("bf16", "bf16", layout)
    first, _, last = (row["ours"] for row in report["rows"])
    assert first["teraflops"] == pytest.approx(2 * 8 * 16 * 24 / first["microseconds"] / 1e6)
    assert [(group["name"], group["rows"]) for group in report["groups"]] == [("small", 2), ("odd", 1)]
    assert report["groups"][0]["teraflops"] == pytest.approx(
        math.sqrt(first["teraflops"] * last["teraflops"])
    )


@pytest.mark.parametrize("layout", ["nt", "nn", "tn", "tt"])
def test_the_baseline_on_cuda(cli, cuda, layout):
    write_shapes(cli, "m,n,k\n512,768,1024\n")
    report = cli.json(*BENCH, "--device", cuda, "--layout", layout)
    if report["baseline"] is None:
        pytest.skip("cuBLASLt is not installed")
    (row,) = report["rows"]
    assert row["ratio"] == pytest.approx(row["baseline"]["microseconds"] / row["ours"]["microseconds"])
    assert report["groups"][0]["ratio"] == pytest.approx(row["ratio"])


def test_a_simulator_says_that_its_times_are_its_own(cli):
    write_shapes(cli, SHAPES)
    done = cli.run(*SIMULATED, "--group", "odd")
    assert "the simulator's times" in done.stdout
    assert "[1/1] odd 3x5x7" in done.stderr
    report = cli.json(*SIMULATED, "--group", "odd")
    assert (report["simulated"], report["baseline"], report["rows"][0]["ratio"]) == (True, None, None)


def test_a_search_passes_over_what_the_chip_cannot_run(cli):
    write_shapes(cli, "m,n,k\n8,8,256\n")
    (row,) = cli.json(*SIMULATED, "--tile", "64x64,128x64", "--stages", "2,99")["rows"]
    assert [timing["configuration"]["tile_m"] for timing in row["candidates"]] == [64, 128]
    fastest = min(row["candidates"], key=lambda timing: timing["microseconds"])
    assert row["ours"]["configuration"] == fastest["configuration"]
    assert "none of the combinations" in cli.refusal(*SIMULATED, "--stages", "98,99")


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffGroup,M,N,K\r\nx,2,3,4\r\n",
        "group,m,n,k\rx,2,3,4",
        "k;note;N;group;m\n4;a, b;3;x;2,0\n",
        "group\tm\tn\tk\n\n\t\t\t\nx\t2\t3\t4\n",
        '"group","m","n","k","note"\n"x","2","3","4","two\nlines, ""quoted"""\n',
        "group,m,n,k\nx,2,3,4\nTotal,2,3,4\n",
        "group,m,n,k\nx,2,3,4\nx Total,2,3,4\nGrand total:,,,4\n",
        "m,n,k,group\n2,3,4,x\nTOTAL,3,4,\n",
        "sep=;\nOur shapes;;;\n;;;\n group ; m ; n ; k ;\n x ; 2.0 ;\u00a03 ; 4 ;\n",
    ],
)
def test_files_as_spreadsheets_save_them(cli, text):
    write_shapes(cli, text)
    assert shapes_in(cli.json(*SIMULATED)) == [("x", 2, 3, 4)]


@pytest.mark.parametrize("label", ["Total (2 shapes)", "Sum of all", "Sub-total", "Gesamt", "合计"])
def test_a_total_by_another_name(cli, label):
    write_shapes(cli, f"group,m,n,k\nx,1,2,3\nx,2,3,4\n{label},3,5,7\n")
    assert shapes_in(cli.json(*SIMULATED)) == [("x", 1, 2, 3), ("x", 2, 3, 4)]


def test_a_shape_that_only_mentions_a_sum(cli):
    write_shapes(cli, "group,m,n,k,reduction\nx,1,2,3,sum\nx,1,2,3,mean\nmean pooling,2,3,4,\n")
    assert shapes_in(cli.json(*SIMULATED)) == [("x", 1, 2, 3), ("x", 1, 2, 3), ("mean pooling", 2, 3, 4)]


@pytest.mark.parametrize(
    ("name", "shown"),
    [(b"007", "007"), (b'"a ""b"", c"', 'a "b", c'), (b"gro\xdf", "gro\ufffd"), (b"", "all")],
)
def test_group_names_stay_text(cli, name, shown):
    write_shapes(cli, b"m,n,k,group\n1,1,1," + name)
    assert shapes_in(cli.json(*SIMULATED)) == [(shown, 1, 1, 1)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no header"),
        ("m,n\n1,2\n", "no header"),
        ("m,n,k\n", "shapes.csv:1: there are no shapes"),
        ("m,n,k,M\n1,2,3,4\n", 'shapes.csv:1: more than one column is named "m"'),
        ("1,2,3\nm,n,k\n1,2,3\n", "shapes.csv:1: this looks like a shape"),
        ("m,n,k\n\n1,2\n", "shapes.csv:3: the row has no value for k"),
        ("m,n,k\n4,096,8,8\n", "shapes.csv:2: the row has 4 cells"),
        ('m,n,k\n"4,096",8,8\n', 'shapes.csv:2: m is "4,096"'),
        ("m;n;k\n8;4.000;8\n", 'shapes.csv:2: n is "4.000"'),
        ("m,n,k\r\n1,1,1\r\n8,8,-8\r\n", 'shapes.csv:3: k is "-8"'),
        ("group,m,n,k\na,1,1,1\nb,3,3,3\nAverage,2,2,2\n", 'shapes.csv:4: the row "Average" may be a shape'),
        ("m,n,k\n0,8,8\n", 'shapes.csv:2: m is "0"'),
        ('m,n,k,note\n1,1,1,"open\n2,2,2,x\n', "shapes.csv:2: a quote is opened"),
        ("m,n,k\n1,1,1\n".encode("utf-16"), "not UTF-8"),
        pytest.param("m,n,k\n" + "1,1,1\n" * 10_001, "limit of 10000 shapes", id="many rows"),
        pytest.param("m,n,k\n1,1,1" + "\n" * 2**20, "limit of 1048576 bytes", id="many bytes"),
    ],
)
def test_a_bad_file_is_refused_before_the_device_is_opened(cli, text, cause):
    write_shapes(cli, text)
    assert cause in cli.refusal(*BENCH, "--device", "absent")


def test_escape_codes_do_not_reach_the_terminal(cli):
    write_shapes(cli, "group,m,n,k,\x1b]0;title\x07\n\x1b[2J\u009b31mü,1,1,1,\n".encode())
    for options, status in (([], 0), (["--group", "other"], 2), (["--json"], 0)):
        done = cli.run(*SIMULATED, *options, status=status)
        assert not set(done.stdout + done.stderr) & set("\x1b\x07\u009b")
    assert r"\x1b[2J\xc2\x9b31mü" in cli.run(*SIMULATED).stdout


def test_a_column_named_batch_is_not_a_gemms_own(cli):
    write_shapes(cli, "batch,m,n,k\n8,2,3,4\n")
    assert cli.json(*SIMULATED)["rows"][0]["shape"] == {"batches": 1, "m": 2, "n": 3, "k": 4}


def test_a_missing_file_or_group(cli):
    assert "No such file" in cli.refusal(*SIMULATED)
    write_shapes(cli, SHAPES)
    assert "Its groups are odd, small" in cli.refusal(*SIMULATED, "--group", "large")


def test_a_row_too_large_for_memory_stops_it_at_once(cli, device):
    write_shapes(cli, "m,n,k\n1,1,1\n9000000,9000000,1\n")
    message = cli.refusal(*BENCH, "--device", device)
    assert "shapes.csv:3:" in message
    assert "memory" in message
    assert "[1/2]" not in message
