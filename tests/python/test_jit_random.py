"""Random control flow gives the same results in a kernel as in plain Python."""

import os
import random
import runpy

import numpy as np
import pytest

import wavesmith as ws

THREADS = 64
NAMES = ["a", "b", "c", "k"]
PROGRAMS = 600 if os.environ.get("WAVESMITH_TEST_LONG") else 25


class Program:
    """Functions of two integers. A name is a Python number at first, and may or may not stay one."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.lines = []
        self.helpers = []
        self.counters = 0
        for name in ["inner", "outer"]:
            self.function(name)
            self.helpers.append(name)

    def pick(self, *makers):
        return self.random.choice(makers)()

    def atom(self, names):
        return self.random.choice([*names, *names, str(self.random.randint(-3, 9))])

    def number(self, names, depth=2):
        if depth == 0:
            return self.atom(names)

        def part():
            return self.number(names, depth - 1)

        return self.pick(
            lambda: self.atom(names),
            lambda: f"({part()} {self.random.choice('+-*^')} {part()}) % 23",
            lambda: f"({part()} + {part()}) % 17 - 5",
            lambda: f"({part()} if {self.condition(names, depth - 1)} else {part()})",
            lambda: f"({part()} {self.random.choice(['and', 'or'])} {part()})",
            lambda: f"{self.random.choice(['min', 'max'])}({part()}, {part()})",
            lambda: f"pair[{self.random.randint(0, 1)}]",
        )

    def condition(self, names, depth=2):
        def comparison():
            return f"{self.atom(names)} {self.random.choice(['<', '<=', '==', '!=', '>'])} {self.atom(names)}"

        def part():
            return self.condition(names, depth - 1)

        if depth == 0:
            return comparison()
        return self.pick(
            comparison,
            comparison,
            lambda: f"{self.atom(names)} % 3",
            lambda: f"{comparison()} <= {self.atom(names)}",
            lambda: f"not ({part()})",
            lambda: f"({part()} {self.random.choice(['and', 'or'])} {part()})",
        )

    def function(self, name):
        self.lines += [f"def {name}(x, y):", "    a, b, c, k, pair = x, y, 1, 0, (2, y)"]
        self.block(1, NAMES, in_loop=False, length=4)
        self.lines += ["    return (a + 3 * b + 5 * c + 7 * k + pair[0]) % 101, pair[1]", ""]

    def block(self, depth, names, in_loop, length=2):
        for _ in range(self.random.randint(1, length)):
            self.statement(depth, names, in_loop)

    def statement(self, depth, names, in_loop):
        def emit(text, deeper=0):
            self.lines.append("    " * (depth + deeper) + text)

        target = self.random.choice(NAMES)
        simple = ["assign", "assign", "update", "tuple", "exit", "call"]
        kind = self.random.choice(simple + ["if", "new", "for", "while"] * (4 - depth))
        self.counters += 1
        fresh = f"n{self.counters}"
        if kind == "update":
            emit(f"{target} += {self.atom(names)} % 3")
        elif kind == "tuple":
            emit(f"pair, {target} = ({self.number(names, 1)}, pair[0]), pair[1]")
        elif kind == "exit":
            emit(f"if {self.condition(names)}:")
            emit(self.exit(names, in_loop), 1)
        elif kind == "call" and self.helpers:
            emit(f"{target}, _ = {self.helpers[-1]}({self.atom(names)}, {self.atom(names)})")
        elif kind == "if":
            for head in ["if", *self.random.choice([[], ["else"], ["elif"], ["elif", "else"]])]:
                emit("else:" if head == "else" else f"{head} {self.condition(names)}:")
                self.block(depth + 1, names, in_loop)
        elif kind == "new":
            for head in [f"if {self.condition(names)}:", f"elif {self.condition(names)}:"]:
                emit(head)
                emit(f"{fresh} = {self.number(names, 1)}", 1)
            emit("else:")
            emit(self.pick(lambda: f"{fresh} = 4", lambda: self.exit(names, in_loop)), 1)
            emit(f"{target} = {fresh}")
        elif kind in ("for", "while"):
            self.loop(kind, emit, fresh, names)
            self.block(depth + 1, [*names, fresh], True)
            if self.random.random() < 0.2:
                emit("else:")
                self.block(depth + 1, names, in_loop, 1)
        else:
            emit(f"{target} = {self.number(names)}")

    def exit(self, names, in_loop):
        return self.random.choice(
            [f"return {self.number(names, 1)}, 7"] + ["break", "continue"] * in_loop * 2
        )

    def loop(self, kind, emit, counter, names):
        bound = f"{self.atom(names)} % 4"
        if kind == "for":
            step = f"{self.atom(names)} % 2 * 3 - 1"
            bounds = self.random.choice([bound, f"-1, {bound}, 2", f"{bound}, -1, -2", f"1, {bound}, {step}"])
            emit(f"for {counter} in range({bounds}):")
            return
        emit(f"{counter} = 0")
        is_endless = self.random.random() < 0.3
        emit("while True:" if is_endless else f"while {counter} < {bound}:")
        emit(f"{counter} += 1", 1)
        if is_endless:
            emit(f"if {counter} > {bound}:", 1)
            emit("break", 2)


@ws.kernel(threads=THREADS)
def for_each_thread(x, y, out, function: ws.Const):
    b = ws.current_builder()
    i = b.thread_id()
    for column, result in enumerate(function(b.load(x.data + i), b.load(y.data + i))):
        b.store(
            out.data + 2 * i + column, ws.cast(result, ws.i64) if isinstance(result, ws.Value) else result
        )


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_random_control_flow_agrees_with_python(seed, tmp_path):
    path = tmp_path / "program.py"
    path.write_text(source := "\n".join(Program(seed).lines))
    function = runpy.run_path(str(path))["outer"]
    x, y = np.random.default_rng(seed).integers(-4, 12, (2, THREADS), dtype=np.int32)
    out = np.zeros((THREADS, 2), np.int64)
    for_each_thread[1](x, y, out, function, device="sim:gfx950")
    assert out.tolist() == [list(function(*pair)) for pair in zip(x.tolist(), y.tolist(), strict=True)], (
        source
    )
