"""Bundles and the tuner from Python, and from there to a C program on the small library."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import wavesmith as ws

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("WAVESMITH_BUILD", ROOT / "build")).resolve()


def spread(target):
    """Fills a tensor with value * scale, and counts its blocks."""
    b = ws.Builder("spread", target, threads=1)
    to = b.tensor_param("to", ws.TensorFormat(ws.f32, 1))
    value, scale = b.param("value", ws.i32), b.param("scale", ws.f32)
    b.param("unused", ws.pointer_to(ws.f32))
    b.store(to.data + b.block_id(), ws.cast(value, ws.f32) * scale)
    return b.finish()


def second_half(target):
    view = ws.BundleView("x", offset_bytes="4 * half", extents=["half"], strides=[1])
    launch = ws.BundleLaunch(
        spread(target), ["half", 1], {"to": view, "value": 6, "scale": 0.5, "unused": None}
    )
    return ws.BundleSpec(
        "second_half",
        [ws.BundleVariant("empty", [], when="half == 0"), ws.BundleVariant("usual", [launch])],
        parameters=[ws.Parameter("x", ws.TensorFormat(ws.f32, 1))],
        definitions={"whole": "x.extents[0]", "half": "whole / 2"},
        requirements=[ws.Requirement("whole % 2 == 0", "{whole} is odd.")],
    )


def test_a_bundle_is_saved_and_opened(tmp_path):
    device = ws.Device.open("emu:gfx950")
    assert ws.save_bundle(second_half(device.target), tmp_path) == sum(
        f.stat().st_size for f in tmp_path.iterdir()
    )
    bundle = ws.Bundle.open(device, tmp_path)
    x = ws.Tensor.dense(device.upload(np.zeros(4, np.float32)), [4])
    assert (bundle.variant_for(x), bundle.workspace_bytes(x)) == ("usual", 0)
    bundle.run(x)
    assert x.buffer.download().tolist() == [0, 0, 3, 3]
    with pytest.raises(ws.Error, match=r"3 is odd\."):
        bundle.run(ws.Tensor.dense(x.buffer, [3]))
    with pytest.raises(ws.Error, match="is for gfx950, and emu:gfx942 is gfx942"):
        ws.Bundle.open(ws.Device.open("emu:gfx942"), tmp_path)


def test_tuning_leaves_the_arguments_alone(tmp_path):
    device = ws.Device.open("sim:sm_90a")
    spec, file = second_half(device.target), ws.TuningFile(tmp_path / "tuning.json")
    x = ws.Tensor.dense(device.upload(np.zeros(4, np.float32)), [4])
    result = ws.tune_variants(device, spec, x, file=file)
    assert (result.winner.name, list(result.refusals), result.is_stored) == ("usual", ["empty"], False)
    assert file.find(device, spec, x) is None
    assert not x.buffer.download().any()


def squares(target, element, threads):
    b = ws.Builder("squares", target, threads=threads)
    x, y = (b.param(name, ws.pointer_to(element)) + b.thread_id() for name in "xy")
    b.store(y, b.load(x) * b.load(x))
    return ws.BundleLaunch(b.finish(), 1)


@pytest.mark.parametrize("element", [ws.f32, ws.i32])
@pytest.mark.parametrize("values", [np.arange(64), np.zeros(64)])
def test_a_variant_cannot_skip_an_output_that_is_right_already(element, values):
    device = ws.Device.open("sim:gfx950")
    x, y = device.upload(values, element), device.upload(values**2, element)

    def tune(threads, **options):
        counts = {"all": 64, "other": threads}
        variants = [
            ws.BundleVariant(name, [squares(device.target, element, n)]) for name, n in counts.items()
        ]
        return ws.tune_variants(device, ws.BundleSpec("squares", variants), x, y, store=False, **options)

    assert len(tune(64).timings) == 2
    with pytest.raises(ws.Error, match='"other" never writes element 48 of argument 2'):
        tune(48)
    with pytest.raises(ws.Error, match="`tolerance` must be 0 or more"):
        tune(48, tolerance=np.nan)


def test_the_checker_holds_a_saved_bundles_stores_to_its_slices(tmp_path):
    device = ws.Device.open("emu:gfx950", check=True)
    variant = ws.BundleVariant("only", [squares(device.target, ws.f32, 8)])
    ws.save_bundle(ws.BundleSpec("squares", [variant]), tmp_path)
    bundle, whole = ws.Bundle.open(device, tmp_path), device.upload(np.full(32, 3, np.float32))
    bundle.run(whole.slice(0, 8), whole.slice(8, 8))
    assert whole.download()[7:17].tolist() == [3, *[9] * 8, 3]
    with pytest.raises(ws.Error, match='writes 4 bytes at element 4 of "y", which has 4'):
        bundle.run(whole.slice(0, 8), whole.slice(16, 4))
    assert not device.report().is_clean


def test_saving_over_links_to_another_bundle_leaves_that_one_whole(tmp_path):
    device = ws.Device.open("emu:gfx950")
    ws.save_bundle(second_half(device.target), tmp_path / "first")
    (tmp_path / "links").mkdir()
    for file in (tmp_path / "first").iterdir():
        (tmp_path / "links" / file.name).symlink_to(file)
    spec = ws.BundleSpec("squares", [ws.BundleVariant("only", [squares(device.target, ws.f32, 64)])])
    with pytest.raises(ws.Error, match="is a link into the bundle"):
        ws.save_bundle(spec, tmp_path / "links")
    assert ws.Bundle.open(device, tmp_path / "first").name == "second_half"


@pytest.fixture(params=["stand_in", "cuda"])
def gpu(request, tmp_path):
    """A target, and a function that runs a command where `auto` is a GPU of that kind."""
    environment = os.environ | {"WAVESMITH_CACHE_DIR": str(tmp_path / "cache")}
    if request.param == "stand_in":
        if not (BUILD / "tests/hip/libamdhip64.so.7").exists():
            pytest.skip("the stand-in for HIP is not built")
        environment |= {"LD_LIBRARY_PATH": str(BUILD / "tests/hip"), "CUDA_VISIBLE_DEVICES": ""}
    elif not ws.Device.open().name.startswith("cuda"):
        pytest.skip("there is no NVIDIA GPU")

    def run(*command, status=0):
        done = subprocess.run(
            command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=300, check=False
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    return ("gfx942" if request.param == "stand_in" else "sm_90a"), run


def test_a_c_program_runs_our_gemm_and_a_kernel_that_was_tuned_in_python(gpu, tmp_path):
    target, run = gpu
    is_real = target == "sm_90a"

    def compile_gemm(chip, folder):
        words = f"compile gemm --target {chip} --shape 4096x192x256 --emit bundle -o {folder}"
        run(
            BUILD / "wavesmith",
            *words.split(),
            *([] if chip == target else ["--config", "tile_m=64 tile_n=64"]),
        )

    compile_gemm(target, "gemm")
    quickly = [] if is_real else ["--long", "4096", "--quick"]
    run(sys.executable, ROOT / "examples/python/tune_and_bundle.py", "saxpy", *quickly)
    (entries,) = json.loads((tmp_path / "cache/tuning.json").read_text())["chips"].values()
    assert len(entries) == 2

    program = BUILD / "examples/run_bundles"
    sizes = ["0", "1", "40", "150", *(["1000", "9001"] if is_real else [])]
    assert run(program, "gemm", "saxpy", *sizes).splitlines() == [
        f"{target}, M = {m}: 0 wrong" for m in sizes
    ]

    compile_gemm("gfx950", "other")
    assert 'the bundle "other" is for gfx950' in run(program, "other", "saxpy", "1", status=2)
    binary = next((tmp_path / "saxpy").glob("saxpy-*"))
    binary.write_bytes(binary.read_bytes()[:-1])
    assert f'the bundle "saxpy" is damaged: {binary.name}' in run(program, "gemm", "saxpy", "1", status=2)
    manifest = tmp_path / "gemm/launch.json"
    manifest.write_text(manifest.read_text().replace('"format": 1', '"format": 3'))
    assert 'the bundle "gemm" has format 3' in run(program, "gemm", "saxpy", "1", status=2)


def test_the_c_program_needs_only_the_small_library():
    def needed(path):
        listing = subprocess.check_output(["objdump", "-p", path], text=True)
        return {name.split(".")[0] for name in re.findall(r"NEEDED +(\S+)", listing)}

    library = BUILD / "libwavesmith_runtime.so"
    assert needed(BUILD / "examples/run_bundles") == {"libwavesmith_runtime", "libc"}
    glibc = {"libc", "libm", "libdl", "libpthread", "ld-linux-x86-64"}  # Before 2.34 it had more parts.
    assert needed(library) <= {"libstdc++", "libgcc_s", *glibc}
    assert library.stat().st_size < 2_000_000
    symbols = subprocess.check_output(["nm", "-D", "--demangle", library], text=True)
    assert re.findall(r".*(?:llvm|wavesmith::|fmt::).*", symbols) == []


def test_an_output_may_overlap_only_what_the_spec_allows():
    device = ws.Device.open("sim:gfx942")
    b = ws.Builder("double", device.target, threads=4)
    x, y = (b.param(name, ws.pointer_to(ws.i32)) + b.thread_id() for name in "xy")
    b.store(y, b.load(x) * 2)
    variants = [ws.BundleVariant("only", [ws.BundleLaunch(b.finish(), 1)])]
    memory = device.upload(np.ones(5, np.int32))
    first = memory.slice(0, 4)
    derived = ws.Bundle(device, ws.BundleSpec("double", variants))
    with pytest.raises(ws.Error, match='"y" overlaps "x"'):
        derived.run(first, memory.slice(1, 4))
    derived.run(first, first)
    with pytest.raises(ws.Error, match='"y" overlaps "x"'):
        ws.Bundle(device, ws.BundleSpec("double", variants, outputs=[ws.BundleOutput("y")])).run(first, first)
    in_place = [ws.BundleOutput("y", in_place_with=["x"])]
    ws.Bundle(device, ws.BundleSpec("double", variants, outputs=in_place)).run(first, first)
    assert list(memory.values()) == [4, 4, 4, 4, 1]
