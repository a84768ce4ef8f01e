"""Compiles the kernel with which the `hip` device fills memory in a graph, and writes it as C++ literals.

Run it after changing the kernel or adding an AMD chip:

    PYTHONPATH=build/python python scripts/embed_fill_kernel.py > src/runtime/hip/fill_kernels.inc
"""

import re

import wavesmith as ws

THREADS = 256
LINE_WIDTH = 100


def fill_kernel(target: ws.Target) -> ws.Kernel:
    """Its parameters are `FillArguments` in src/runtime/hip/fill.cpp."""
    b = ws.Builder("fill", target, threads=THREADS)
    head = b.param("head", ws.pointer_to(ws.u8))
    body = b.param("body", ws.pointer_to(ws.u32))
    tail = b.param("tail", ws.pointer_to(ws.u8))
    vectors = b.param("vectors", ws.i64)
    head_bytes = b.param("head_bytes", ws.i32)
    tail_bytes = b.param("tail_bytes", ws.i32)
    pattern = b.param("pattern", ws.u32)
    thread = b.block_id() * THREADS + b.thread_id()
    for edge, count in ((head, head_bytes), (tail, tail_bytes)):
        b.store_if(thread < count, edge + thread, ws.cast(pattern, ws.u8))
    with b.for_range(ws.cast(thread, ws.i64), vectors, ws.cast(b.grid_size() * THREADS, ws.i64)) as index:
        b.store(body + 4 * index, ws.concat([pattern] * 4))
    return b.finish()


def literal_lines(data: bytes) -> list[str]:
    plain = re.compile(rb"[A-Za-z_.]")
    lines = [""]
    for byte in data:
        if len(lines[-1]) > LINE_WIDTH:
            lines.append("")
        lines[-1] += chr(byte) if plain.match(bytes([byte])) else f"\\{byte:o}"
    return [f'    "{line}"' for line in lines]


def main() -> None:
    print("// Written by scripts/embed_fill_kernel.py. Do not edit.")
    for target in ws.Target.all():
        if target.is_amd:
            print(f'FillKernel{{"{target.name}",')
            print("\n".join(literal_lines(ws.compile(fill_kernel(target)).binary)) + "sv},")


if __name__ == "__main__":
    main()
