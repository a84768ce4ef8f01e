"""On random functions, the bytecode tells an early exit from a block's own end. It differs in each Python."""

import contextlib
import random

import wavesmith as ws
from wavesmith._watch import Watch

HEADS = [
    "with b.when(x < 3):",
    "with b.for_range(0, x) as i:",
    "with b.when(x < 3), b.for_range(0, 2):",
    "with own(b.when(x < 3)):",
    "with open_file():",
    "for k in range(2):",
    "while again():",
    "if flip():",
    "try:",
]


def statements(choices, depth, in_block=False, in_loop=False, block_in_loop=False):
    """Lines of source. `left()` comes before each jump out of a block, and `step()` is all the other work."""
    lines = []
    for _ in range(choices.randint(1, 3)):
        if depth == 0 or choices.random() < 0.3:
            lines.append(choices.choice(["step()", "t = step()", "pass", "t, u = x, step()"]))
            continue
        head = choices.choice(HEADS)
        is_block, is_loop = "b." in head, head.startswith(("for", "while"))
        inner = (in_block or is_block, in_loop or is_loop, not is_loop and (block_in_loop or is_block))
        lines += [head, *("    " + line for line in statements(choices, depth - 1, *inner))]
        if head == "try:":
            lines += [choices.choice(["finally:", "except KeyError:"]), "    step()"]
        elif head == "if flip():" and choices.random() < 0.5:
            lines += ["else:", *("    " + line for line in statements(choices, depth - 1, *inner))]
    if choices.random() < 0.08:
        jump = choices.choice(["return", "return x", "return 1", *["break", "continue"] * in_loop])
        leaves = in_block if jump.startswith("return") else block_in_loop
        lines += ["left()"] * leaves + [jump]
    return lines


@contextlib.contextmanager
def own(block):
    with block:
        yield


def outcome(source, seed):
    """Whether the function jumped out of a block, and whether it was refused for that."""
    jumps, choices = [], random.Random(seed)
    names = {
        "step": lambda: None,
        "left": lambda: jumps.append(True),
        "flip": lambda: choices.random() < 0.7,
        "again": lambda: choices.random() < 0.6,
        "open_file": lambda: memoryview(b""),
        "own": own,
    }
    exec(source, names)
    b = ws.Builder("kernel", ws.Target.named("gfx942"))
    try:
        names["function"](b, b.thread_id())
    except ws.Error as error:
        if "missing for every thread" not in str(error):
            raise
        return bool(jumps), True
    return bool(jumps), False


def test_no_right_function_is_refused_and_no_skipped_code_is_missed(monkeypatch):
    # The bodies draw random numbers, which is refused too, and would end most functions before their jumps.
    monkeypatch.setattr(Watch, "misuse", lambda *_: None)
    refusals = 0
    for seed in range(600):
        lines = statements(random.Random(seed), depth=3)
        # With more code at the end, every `return` skips some.
        ends_in_work = seed % 2 == 0
        source = "\n    ".join(["def function(b, x):", *lines, *["step()"] * ends_in_work])
        jumped, refused = outcome(source, seed)
        assert jumped or not refused, source
        if jumped and ends_in_work and "continue" not in source and "break" not in source:
            assert refused or "return" in [line.split()[0] for line in lines if line[0] != " "], source
        refusals += refused
    assert refusals > 40
