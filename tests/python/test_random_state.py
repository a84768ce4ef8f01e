"""Random bodies that read and write Python's state are refused, or compute what Python's own loop does."""

import os
import random
import textwrap
import types

import numpy as np

import wavesmith as ws

SETUP = """
name, row, grid, table, empty = 1, [1, 2], [[1, 2], [3, 4]], {0: 1, 1: 2}, [None, None]
holder, array, k, m, on, off = SimpleNamespace(p=1), np.array([1, 2]), 0, 0, True, False
def get(): return row[0]
def put(value): holder.p = value
def fill(items, value):
    for at in range(len(items)): items[at] = value
"""
# For each piece of state: its entries, other ways to read it, and other ways to write it.
STATE = [
    (["name"], [], []),
    (["row[0]", "row[1]", "row[k]", "row[m]", "row[1 - k]"], ["sum(row)", "get()"], ["fill(row, {})"]),
    (["grid[k][m]", "grid[0][k]", "grid[k][1]", "grid[1][0]"], ["sum(grid[k])"], ["fill(grid[k], {})"]),
    (["table[k]", "table[0]", "table[1]"], ["sum(table.values())"], []),
    (["empty[k]", "empty[0]", "empty[1]"], [], []),
    (["holder.p"], [], ["put({})"]),
    (["array[k]", "array[0]", "array[1]"], ["array.sum()"], ["array[:] = {}", "array.fill({})"]),
]
HEADS = ["for k in range(2):", "for m in range(2):", "for k in range(1):", "for k in range(1, 2):"]
HEADS += ["if on:", "if off:"]


def statements(choices, state, depth):
    entries, readers, writers = state
    lines = []
    for _ in range(choices.randint(1, 3)):
        read = f"int({choices.choice(entries + readers)} or 0)"
        if depth > 0 and choices.random() < 0.3:
            head = choices.choice(HEADS)
            lines += [head, *(" " + line for line in statements(choices, state, depth - 1))]
        elif choices.random() < 0.4:
            lines.append(f"total += {read} * {choices.randint(1, 99)}")
        else:
            write = choices.choice([entry + " = {}" for entry in entries] + writers)
            lines.append(write.format(choices.randint(5, 50) if choices.random() < 0.8 else read + " + 1"))
    return lines


def function_of(head, body, after):
    lines = [SETUP, head, *(" " + line for line in [*body, "k = m = 0"]), *after, "return total"]
    names = {"np": np, "SimpleNamespace": types.SimpleNamespace}
    exec("def function(b, total):" + textwrap.indent("\n".join(lines), " "), names)
    return names["function"]


def test_a_body_that_is_accepted_is_right():
    device = ws.Device.open("sim:gfx950")
    out = device.allocate(ws.i32, 1)
    seeds, accepted = 4000 if os.environ.get("WAVESMITH_TEST_LONG") else 200, 0
    for seed in range(seeds):
        choices = random.Random(seed)
        state = choices.choice(STATE)
        body, after = statements(choices, state, 2), statements(choices, state, 1) * (seed % 2)
        block, passes = choices.choice([("b.for_range(0, 3)", 3), ("b.when(b.thread_id() < 0)", 0)])
        b = ws.Builder("kernel", device.target, threads=64)
        try:
            total = function_of(f"with {block}:", body, after)(b, b.var(0))
        except ws.Error:
            continue
        b.store(b.param("out", ws.pointer_to(ws.i32)), total)
        device.load(b.finish()).launch(1, out)
        expected = function_of(f"for _ in range({passes}):", body, after)(None, 0)
        assert out.download()[0] == expected, "\n".join([block, *body, "# After it:", *after])
        accepted += 1
    assert accepted > seeds // 3
