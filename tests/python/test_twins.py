"""The tutorial's kernels, written in Python, give the IR that its C++ sources give."""

import math
import operator
import os
import runpy
import subprocess
from pathlib import Path

import pytest

import wavesmith as ws

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples/python/stream_k.py"))


def keep_positives(target):
    lanes = target.wave_size
    b = ws.Builder("keep_positives", target, threads=lanes)
    x, kept, sums = (b.param(name, ws.pointer_to(ws.f32)) for name in ("x", "kept", "sums"))
    columns = b.param("columns", ws.i32)
    row_start = ws.cast(b.block_id(), ws.i64) * ws.cast(columns, ws.i64)
    lanes_below = (b.constant(ws.u64, 1) << ws.cast(b.lane_id(), ws.u64)) - 1
    count = b.var(0)
    total = b.var(0.0)
    with b.for_range(0, columns, lanes) as first:
        column = first + b.lane_id()
        value = b.load_if(column < columns, x + row_start + column)
        votes = ws.ballot(value > 0.0)
        with b.when(value > 0.0):
            place = count + ws.cast(ws.popcount(votes & lanes_below), ws.i32)
            b.store(kept + row_start + place, value)
            total += value
        count += ws.cast(ws.popcount(votes), ws.i32)
    total.value = ws.wave_reduce(total, operator.add)
    b.store_if(b.lane_id() == 0, sums + b.block_id(), total)
    return b.finish()


def transpose(target):
    layout = ws.Layout([(0, 1), (0, 2), (0, 4), (0, 8), (0, 16), (1, 0)]).repeat_slots(16, ws.Axis.row)
    b = ws.Builder("transpose", target, threads=layout.threads)
    source, to = b.param("from", ws.pointer_to(ws.f32)), b.param("to", ws.pointer_to(ws.f32))
    tile = ws.SharedTile(b, "tile", ws.SharedFormat(ws.f32, (32, 32)))
    cells = [layout.element_at(b.thread_id(), slot) for slot in range(layout.slots)]
    for row, column in cells:
        b.store(tile.at(row, column), b.load(source + row * 32 + column))
    b.barrier()
    for row, column in cells:
        b.store(to + row * 32 + column, b.load(tile.at(column, row)))
    return b.finish()


def embed(target):
    b = ws.Builder("embed", target, threads=128)
    rows = ws.TensorFormat(ws.bf16, alignment=16, extent_multiple=8)
    table = b.tensor_param("table", rows)
    tokens = b.param("tokens", ws.pointer_to(ws.i32))
    out = b.tensor_param("out", rows)

    def address(row, column):
        inside = (row < out.extents[0]) & (column < out.extents[1])
        token = ws.cast(b.load_if(inside, tokens + row), ws.i64)
        return token * table.strides[0] + column, inside & (token >= 0)

    loader = ws.TileLoader(b, ws.MatrixView.gathered(table.data, address, run=8, alignment=16), (32, 64))
    tile = ws.SharedTile(b, "tile", loader.format)
    index = ws.TileIndex(b.block_id(0), b.block_id(1))
    if loader.is_async:
        loader.start(index, tile)
    else:
        loader.commit(loader.fetch(index), tile)
    b.barrier()
    ws.store_tile(b, out, index, tile)
    return b.finish()


def attention(target, head=64, queries=64, keys=32):
    b = ws.Builder("attention", target, threads=128)
    rows = ws.TensorFormat(ws.bf16, alignment=16, extent_multiple=8, max_pitch=1 << 20)
    q, k, v, o = (b.tensor_param(name, rows) for name in "qkvo")
    scoring = ws.Mma(b, ws.bf16, (queries, keys, head), whole_rows=True)
    mixing = ws.Mma(b, ws.bf16, (queries, head, keys), whole_rows=True)
    score_rows, output_rows = ws.TileRows(b, scoring.layout), ws.TileRows(b, mixing.layout)
    k_tiles, v_tiles = ws.TileLoader(b, k, (keys, head)), ws.TileLoader(b, v, (keys, head))
    pipeline = ws.Pipeline(b, [k_tiles, v_tiles], 2)

    q_tile = ws.load_tile(b, q, (b.block_id(), 0), scoring.operand())
    query = b.block_id() * queries + score_rows.indices()
    largest = b.var(score_rows.filled(-math.inf))
    total = b.var(score_rows.filled(0))
    output = mixing.finish(mixing.zeros())
    mixed = b.var(output.values)

    steps = (0, (b.block_id() + 1) * (queries // keys))
    for k_tile, v_tile in pipeline.run(steps, [k_tiles.column(0), v_tiles.column(0)]):
        scores = scoring.finish(scoring.multiply(q_tile, k_tile))
        scores = scores.with_(scores.values * (math.log2(math.e) / math.sqrt(head)))
        first_key = pipeline.step() * keys
        scores = score_rows.mask(scores, None, query + 1 - first_key, -math.inf)
        grown = ws.max(largest, score_rows.reduce(scores, ws.max))
        shrink = ws.exp2(largest - grown)
        weights = scores.with_(ws.exp2(scores.values - score_rows.spread(grown)))
        largest.value = grown
        total.value = total * shrink + score_rows.reduce(weights, operator.add)
        sums = mixing.starting_from(output.with_(mixed * output_rows.spread(shrink)))
        mixing.accumulate(sums, ws.cast(weights, ws.bf16), v_tile.transposed())
        mixed.value = mixing.finish(sums).values
    ws.store_tile(b, o, (b.block_id(), 0), ws.cast(output.with_(mixed / output_rows.spread(total)), ws.bf16))
    return b.finish()


@pytest.fixture(scope="module")
def cpp_ir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ir")
    program = os.environ.get("WAVESMITH_TUTORIAL_IR", "build/tests/python/wavesmith_tutorial_ir")
    subprocess.run([program, folder], check=True, capture_output=True)
    return folder


@pytest.mark.parametrize("target", ws.Target.all(), ids=lambda target: target.name)
@pytest.mark.parametrize("build", [EXAMPLE["stream_k_gemm"], keep_positives, transpose, embed, attention])
def test_the_ir_is_that_of_the_cpp_twin(build, target, cpp_ir):
    kernel = build(target)
    wanted = (cpp_ir / f"{kernel.name}.{target.name}.ir").read_text()
    assert kernel.to_string(with_source_lines=False).splitlines() == wanted.splitlines()
    assert ".cpp:" not in str(kernel)


@pytest.mark.parametrize("device", ["sim:gfx942", "sim:gfx950", "sim:sm_90a", "emu:gfx950"])
def test_the_stream_k_example_is_right_and_has_no_race(device):
    assert EXAMPLE["main"](device) == 0


def test_the_stream_k_example_is_right_on_a_gpu():
    device = ws.Device.open()
    if device.is_simulated:
        pytest.skip("there is no GPU")
    assert EXAMPLE["multiplies_rightly"](device, m=1000, n=1032, k=2056)
