"""What the tests of a body's state share."""

import contextlib

import numpy as np

import wavesmith as ws


def sum_of(pattern):
    """A pattern gets a pointer to 1, 2, 3, 4 and a Var to add to."""
    device = ws.Device.open("sim:gfx950")
    b = ws.Builder("kernel", device.target, threads=64)
    total = b.var(0)
    pattern(b, b.param("x", ws.pointer_to(ws.i32)), total)
    b.store(b.param("out", ws.pointer_to(ws.i32)), total)
    out = device.allocate(ws.i32, 1)
    device.load(b.finish()).launch(1, device.upload(np.arange(1, 5, dtype=np.int32)), out)
    return out.download()[0]


def never(b):
    return b.when(b.thread_id() < 0)


def pipeline_of(b, stages=2):
    tensor = b.tensor_param("a", ws.TensorFormat(ws.f32, alignment=16, extent_multiple=4))
    loader = ws.TileLoader(b, tensor, (16, 16))
    return ws.Pipeline(b, [loader], stages), (0, 4), [loader.row(0)]


def steps_of(b):
    pipeline, steps, strips = pipeline_of(b)
    return pipeline.run(steps, strips)


class Cursor:
    shared = 0

    def __init__(self, b, p):
        self.b, self.p = b, p

    def take(self):
        value = self.b.load(self.p)
        self.p += 1
        return value

    @property
    def next(self):
        return self.take()

    def fetch(self, i):
        self.fetched = self.b.load(self.p + i)


@contextlib.contextmanager
def four_times(b):
    with b.for_range(0, 4) as i:
        yield i


class FourTimes:
    def __init__(self, b, after_pass=None):
        self.block, self.index, self.after_pass = b.for_range(0, 4), None, after_pass

    def __enter__(self):
        self.index = self.block.__enter__()
        return self

    def __exit__(self, *exception):
        if self.after_pass:
            self.after_pass()
        return self.block.__exit__(*exception)
