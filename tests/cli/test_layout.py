"""`layout`: its numbers against the chips' own formulas, and its two pictures against those numbers."""

from xml.etree import ElementTree

import numpy as np
import pytest

READ = "--target sm_90a --shape 64x64 --instruction 16x8x16"
SVG = "{http://www.w3.org/2000/svg}"


def layout(cli, words):
    return cli.json("layout", *words.split())


def assert_panel(report, name, expected):
    panel = np.array(report["panels"][name])
    np.testing.assert_array_equal(panel, expected(*np.indices(panel.shape)))


def test_a_plain_tile(cli):
    report = layout(cli, "--target gfx950 --dtype f32 --shape 3x50")
    assert np.shape(report["panels"]["offset"]) == (3, 50)
    assert_panel(report, "offset", lambda row, column: 4 * (50 * row + column))
    assert_panel(report, "bank", lambda row, column: (50 * row + column) % 64)


def test_a_swizzled_tile_either_way_round(cli):
    def offset(row, column):
        return 128 * row + ((2 * column) ^ (16 * (row % 8)))

    report = layout(cli, "--target sm_90a --shape 16x64 --swizzle 128")
    assert_panel(report, "offset", offset)
    assert_panel(report, "bank", lambda row, column: offset(row, column) // 4 % 32)
    report = layout(cli, "--target sm_90a --shape 64x16 --transposed")
    assert_panel(report, "offset", lambda row, column: offset(column, row))


@pytest.mark.parametrize(
    ("words", "shape", "lane", "slot"),
    [
        ("gfx942 16x16x16 a", (16, 16), lambda m, k: m + 16 * (k // 4), lambda m, k: k % 4),
        ("gfx950 32x32x16 b", (32, 16), lambda n, k: n + 32 * (k // 8), lambda n, k: k % 8),
        ("gfx942 32x32x8 c", (32, 32), lambda m, n: n + m // 4 % 2 * 32, lambda m, n: m % 4 + m // 8 * 4),
        ("sm_90a 16x8x16 b", (8, 16), lambda n, k: 4 * n + k % 8 // 2, lambda n, k: k % 2 + k // 8 * 2),
        ("sm_90a 16x8x16 c", (16, 8), lambda m, n: m % 8 * 4 + n // 2, lambda m, n: n % 2 + m // 8 * 2),
    ],
)
def test_an_operand_in_registers(cli, words, shape, lane, slot):
    report = layout(cli, "--target {} --instruction {} --operand {}".format(*words.split()))
    assert np.shape(report["panels"]["lane"]) == shape
    assert_panel(report, "lane", lane)
    assert_panel(report, "slot", slot)


def test_a_swizzle_removes_the_conflicts_of_ldmatrix(cli):
    plain = layout(cli, f"{READ} --swizzle 0")
    assert_panel(plain, "lane", lambda row, k: row + k // 8 * 16)
    assert_panel(plain, "phase", lambda row, k: row // 8 + k // 8 * 2)
    assert_panel(plain, "bank", lambda row, k: k // 2)
    # Each phase takes eight rows from the same four banks.
    assert plain["cost"] == {
        "instruction": "load_matrices",
        "bytes": 16,
        "reads": 1,
        "phases": 4,
        "bank_conflicts": 4 * 7,
        "phases_assumed": False,
    }
    assert layout(cli, READ)["cost"]["bank_conflicts"] == 0


@pytest.mark.parametrize(
    ("words", "instruction", "lanes", "assumed"),
    [
        ("--target gfx950 --instruction 16x16x32", "vector", 64, False),
        ("--target gfx950 --instruction 16x16x32 --transposed", "read_transposed", 64, True),
        ("--target gfx942 --instruction 16x16x16 --transposed", "elements", 64, True),
        (
            "--target sm_90a --instruction 16x8x16 --operand b --transposed",
            "load_matrices_transposed",
            16,
            False,
        ),
    ],
)
def test_the_lanes_share_an_operand_equally(cli, words, instruction, lanes, assumed):
    report = layout(cli, f"{words} --shape 64x64")
    cost = report["cost"]
    assert (cost["instruction"], cost["phases_assumed"]) == (instruction, assumed)
    assert ("(assumed)" in report["heading"][-1]) == assumed
    assert (
        list(np.bincount(np.ravel(report["panels"]["lane"]))) == [cost["reads"] * cost["bytes"] // 2] * lanes
    )
    assert np.max(report["panels"]["phase"]) == cost["phases"] - 1


def test_the_text(cli):
    assert cli.run(
        "layout", "--target", "gfx942", "--shape", "2x4", "--swizzle", 0, "--show", "offset"
    ).stdout == (
        "gfx942: a shared tile of 2x4 bf16, rows contiguous, swizzle 0\n"
        "\n"
        "offset: the bytes from the tile's start to each element\n"
        "   |  0  1  2  3\n"
        "---+------------\n"
        " 0 |  0  2  4  6\n"
        " 1 |  8 10 12 14\n"
    )


def test_the_svg_holds_every_number_as_text(cli):
    assert cli.run("layout", *READ.split(), "-o", "read.svg").stdout == "saved read.svg\n"
    picture = (cli.folder / "read.svg").read_text()
    assert cli.run("layout", *READ.split(), "--format", "svg").stdout == picture
    drawn = {}
    for group in ElementTree.fromstring(picture).iter(f"{SVG}g"):
        numbers = [int(str(text.text)) for text in group.iter(f"{SVG}text")]
        # The columns' numbers come first, and each row starts with its own.
        drawn[group.get("id")] = np.reshape(numbers[16:], (16, 17))[:, 1:].tolist()
    assert drawn == layout(cli, READ)["panels"]


def test_the_largest_tile(cli):
    assert np.shape(layout(cli, "--target gfx950 --shape 256x64")["panels"]["bank"]) == (256, 64)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "needs --shape"),
        ("--shape 0x8", "sides of 1 to 256"),
        ("--shape 257x1", "sides of 1 to 256"),
        ("--shape 256x65", "at most 16384"),
        ("--shape 8x8x8", "takes RxC"),
        ("--shape 8x8 --swizzle 48", "48"),
        ("--shape 8x8 --swizzle 128", "wavesmith: a tile stored as 8 rows of 16 bytes cannot have a swizzle"),
        ("--shape 8x8 --operand a", "needs --instruction"),
        ("--shape 8x8 --show lane", "offset, bank"),
        ("--shape 8x8 --format png", "png"),
        ("--instruction 16x16", "--instruction takes MxNxK"),
        ("--instruction 16x16x32", "It has 16x16x16, 32x32x8"),
        ("--instruction 16x16x16 --dtype e4m3", "none for that --dtype"),
        ("--instruction 16x16x16 --transposed", "need --shape"),
        ("--instruction 16x16x16 --shape 8x64", "cannot hold"),
        ("--instruction 16x16x16 --shape 16x16 --operand c", "accumulator is not read"),
    ],
)
def test_bad_usage_leaves_the_output_alone(cli, words, cause):
    (cli.folder / "tile.svg").write_text("an earlier drawing")
    assert cause in cli.refusal("layout", "--target", "gfx942", "-o", "tile.svg", *words.split())
