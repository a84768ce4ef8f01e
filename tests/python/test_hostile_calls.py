"""Random calls of the whole kernel API, with arguments of the types in its stubs, never crash or hang."""

import ast
import contextlib
import enum
import faulthandler
import os
import random
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

import wavesmith as ws
from wavesmith._reach import Reach
from wavesmith._watch import Watch

SENSIBLE = [0, 1, 1, 2, 2, 4, 8, 16, 32, 64, 64, 128]
EXTREME = [-1, -128, 3, 7, 513, 65536, 2**30, 2**31 - 1, -(2**31), 2**62, 2**63 - 1, -(2**63)]


def functions_of(module, stub):
    """The functions, methods and properties of a stub, each with its module or class."""
    for node in ast.parse((Path(ws.__file__).parent / "_core" / stub).read_text()).body:
        is_class = isinstance(node, ast.ClassDef)
        name = getattr(node, "name", "_")
        if name == "Buffer":
            return  # From here on the stub has the runtime, whose calls take real memory and time.
        if name.startswith("_") or name in ("Error", "compile"):
            continue
        for function in node.body if is_class else [node]:
            if isinstance(function, ast.FunctionDef) and (node.name, function.name) != ("Builder", "finish"):
                yield getattr(module, node.name) if is_class else module, function


FUNCTIONS = [
    *functions_of(ws._core, "__init__.pyi"),
    *functions_of(ws.amd, "amd.pyi"),
    *functions_of(ws.hopper, "hopper.pyi"),
]
# Most of the others are properties and operators, which have less to get wrong.
CALLS = [(owner, f) for owner, f in FUNCTIONS if len(f.args.args) > 1 and not f.decorator_list]


class RandomCaller:
    """Keeps all that its calls return, for later calls to take."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.made = defaultdict(list)
        self.blocks = []
        self.succeeded = Counter()
        target = self.random.choice(ws.Target.all())
        b = ws.Builder(
            "kernel", target, threads=256, cluster=1 if target.max_cluster == 1 else self.random.randint(1, 2)
        )
        tensor = b.tensor_param(
            "a", ws.TensorFormat(ws.bf16, alignment=16, extent_multiple=8, max_pitch=1024)
        )
        loader, mma = ws.TileLoader(b, tensor, (128, 64)), ws.Mma(b, ws.bf16, (128, 128, 64))
        pointers = [b.param(f"p{i}", ws.pointer_to(kind)) for i, kind in enumerate([ws.i32, ws.i64, ws.f32])]
        self.keep(
            [b, b, b, target, *target.matrix_instructions, tensor, loader, loader.row(0), mma, *pointers]
        )
        self.keep([b.thread_id(), b.var(0), b.shared("s", ws.u64, 8), b.thread_id() < 3, tensor.data])
        self.keep([ws.SharedTile(b, "t", loader.format), mma.zeros(), mma.finish(mma.zeros()), mma.layout])
        self.keep([ws.Team(), ws.Team(128), loader.format, ws.TileSchedule(b, 2, 2, 2).step_at(0)])

    def keep(self, result):
        if isinstance(result, list | tuple):
            for item in result:
                self.keep(item)
        elif type(result).__name__ in ("WithBlock", "ForBlock"):
            self.blocks.append(result)
            self.keep(next(result, None) if hasattr(result, "__next__") else result.__enter__())
        else:
            self.made[type(result).__name__].append(result)

    def end_block(self):
        block = self.blocks.pop()
        list(block) if hasattr(block, "__next__") else block.__exit__(None, None, None)

    def of_type(self, annotation):
        choose = self.random.choice
        if isinstance(annotation, ast.BinOp):
            return self.of_type(choose([annotation.left, annotation.right]))
        if isinstance(annotation, ast.Subscript):
            kind, inner = ast.unparse(annotation.value), annotation.slice
            if kind == "Callable":
                return lambda *_: self.of_type(inner.elts[1])
            if kind == "tuple":
                return tuple(self.of_type(item) for item in inner.elts)
            return [self.of_type(inner) for _ in range(choose([0, 1, 1, 1, 2, 3]))]
        return self.named(ast.unparse(annotation).rpartition(".")[2])

    def named(self, name):
        choose = self.random.choice
        if name == "Operand":
            return self.named(choose(["Value", "Value", "Value", "Var", "int", "int", "float"]))
        if name == "TileIndexLike":
            return self.named("Operand"), self.named("int")
        if name == "int":
            return choose(SENSIBLE if self.random.random() < 0.75 else EXTREME)
        plain = {"bool": [False, True], "float": [0.5, -1e300], "str": ["", "%d{}", f"n{choose(range(99))}"]}
        if name in plain or name in ("None", "object", "Any", "slice"):
            return choose(plain.get(name, [None]))
        kind = next((getattr(m, name) for m in (ws, ws.amd, ws.hopper) if hasattr(m, name)), None)
        return choose(list(kind) if isinstance(kind, enum.EnumMeta) else self.made[name])

    def call(self, owner, function):
        spec = function.args
        positional = [*spec.posonlyargs, *spec.args]
        takes_self = bool(positional) and positional[0].arg == "self"
        given = len(positional) - self.random.randint(0, len(spec.defaults))
        arguments = [self.of_type(parameter.annotation) for parameter in positional[takes_self:given]]
        options = {p.arg: self.of_type(p.annotation) for p in spec.kwonlyargs if self.random.random() < 0.3}
        print(owner.__name__, function.name, arguments, options, flush=True)
        if function.name == "__init__":
            return owner(*arguments, **options)
        found = getattr(self.named(owner.__name__) if takes_self else owner, function.name)
        return found(*arguments, **options) if callable(found) else found

    def run(self, calls):
        for _ in range(calls):
            owner, function = self.random.choice(FUNCTIONS if self.random.random() < 0.3 else CALLS)
            with contextlib.suppress(ws.Error, TypeError, IndexError, OverflowError):
                self.keep(self.call(owner, function))
                self.succeeded[owner.__name__, function.name] += 1
            with contextlib.suppress(ws.Error):
                if self.blocks and self.random.random() < 0.1:
                    self.end_block()


def test_no_call_crashes_or_hangs():
    seeds = 4000 if os.environ.get("WAVESMITH_TEST_LONG") else 40
    run = subprocess.run([sys.executable, __file__, "0", str(seeds)], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-300:] + run.stderr
    assert int(run.stdout.splitlines()[-1]) > len(FUNCTIONS) // 2


if __name__ == "__main__":
    # Each body here reaches every node of the stubs, which is slow to compare, and draws random numbers.
    Reach.complete, Watch.misuse = lambda reach: reach, lambda *_: None
    succeeded = Counter()
    for seed in range(*map(int, sys.argv[1:])):
        faulthandler.dump_traceback_later(20, exit=True)
        caller = RandomCaller(seed)
        caller.run(600)
        succeeded += caller.succeeded
    print(len(succeeded))
