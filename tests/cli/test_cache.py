"""The compile cache, as processes share it."""

import os
import shutil
import subprocess
import time

import pytest

COMPILE = ["compile", "gemm", "--target", "gfx950", "--shape", "16x16x64"]


@pytest.fixture
def cache(cli):
    cli.environment["WAVESMITH_CACHE_DIR"] = str(cli.folder / "cache")
    return cli.folder / "cache/kernels"


def hits(cli, *options):
    return "disk cache" in cli.json(*COMPILE, *options)["milliseconds"]


def test_the_second_process_hits(cli, cache):
    assert not hits(cli, "--no-cache", "-o", "uncached")
    assert not cache.exists()
    assert not hits(cli)
    assert hits(cli, "-o", "cached")
    assert not hits(cli, "--no-cache")
    assert cli.files()["cached"] == cli.files()["uncached"]


def test_sixteen_processes_fill_one_cache_and_one_is_killed(cli, cache):
    runs = [
        subprocess.Popen(
            [cli.program, *COMPILE, "-o", f"out{index}"],
            cwd=cli.folder,
            env=os.environ | cli.environment,
            stdout=subprocess.DEVNULL,
        )
        for index in range(16)
    ]
    while not cache.exists() and any(run.poll() is None for run in runs):
        time.sleep(0.001)
    runs[0].kill()
    assert [run.wait(timeout=300) for run in runs][1:] == [0] * 15
    assert hits(cli, "-o", "cached")
    cli.run(*COMPILE, "--no-cache", "-o", "wanted")
    files = cli.files()
    assert {files[name] for name in ["cached", *(f"out{index}" for index in range(1, 16))]} == {
        files["wanted"]
    }


def test_a_read_only_folder_is_read_and_left_alone(cli, cache):
    assert not hits(cli)
    before = list(cache.iterdir())
    cache.chmod(0o555)
    program = [cli.program]
    if os.geteuid() == 0:  # Root writes anywhere, unless it gives up that right.
        program = [shutil.which("setpriv"), "--bounding-set=-dac_override", *program]
        if program[0] is None or subprocess.run([*program, "--version"], check=False).returncode != 0:
            pytest.skip("root cannot be kept from writing here")
    cli.program = program[0]
    assert "disk cache" in cli.json(*program[1:], *COMPILE)["milliseconds"]
    assert "link" in cli.json(*program[1:], *COMPILE, "--dtype", "f16")["milliseconds"]
    assert list(cache.iterdir()) == before
    cache.chmod(0o755)


@pytest.mark.parametrize(("xdg", "wanted"), [("{}/xdg", "xdg"), ("relative", ".cache"), ("", ".cache")])
def test_the_default_folder(cli, xdg, wanted):
    cli.environment |= {
        "WAVESMITH_CACHE_DIR": "",
        "XDG_CACHE_HOME": xdg.format(cli.folder),
        "HOME": cli.folder,
    }
    assert not hits(cli)
    assert [path.parent for path in cli.folder.rglob("*.wskernel")] == [
        cli.folder / wanted / "wavesmith/kernels"
    ]


def test_the_size_on_disk(cli, cache):
    cli.environment["WAVESMITH_CACHE_MB"] = "0"
    assert not hits(cli)
    assert not cache.exists()
    cli.environment["WAVESMITH_CACHE_MB"] = "1GB"
    assert 'WAVESMITH_CACHE_MB is "1GB"' in cli.refusal(*COMPILE)
