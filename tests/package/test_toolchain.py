"""The scripts that choose a toolchain and install conda-forge's, with a stand-in for the package manager."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    manager = tmp_path / "micromamba"
    manager.write_text('#!/bin/sh\necho "$@" >>calls\nmkdir -p .toolchain/conda-meta\nexit ${STATUS:-0}\n')
    manager.chmod(0o700)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("WAVESMITH_TOOLCHAIN", "conda-forge")
    return tmp_path


def run(checkout, script, *words):
    return subprocess.run([checkout / "scripts" / script, *words], capture_output=True, text=True)


def calls(checkout):
    return [line.split() for line in (checkout / "calls").read_text().splitlines()]


def test_only_what_is_missing_starts_the_package_manager(checkout):
    for jobs in (["build"], [], ["wheel"], ["test"], ["build", "test"]):
        assert run(checkout, "install-dependencies", *jobs).returncode == 0
    created, extended = calls(checkout)
    assert (created[0], extended[0]) == ("create", "install")
    assert {"llvmdev=22", "lld=22", "sysroot_linux-64=2.28", "--override-channels"} <= set(created)
    assert set(extended[1:]) == {*created[1:], "clang-22"}


def test_a_new_version_replaces_the_old(checkout):
    run(checkout, "install-from-conda-forge", "fmt=9", "ninja")
    run(checkout, "install-from-conda-forge", "fmt=10")
    assert calls(checkout)[1][-3:] == ["conda-forge", "fmt=10", "ninja"]


def test_a_failed_installation_is_tried_again(checkout, monkeypatch):
    monkeypatch.setenv("STATUS", "1")
    assert [run(checkout, "install-dependencies").returncode for _ in range(2)] == [1, 1]


def test_the_linters_are_refused_with_a_remedy(checkout):
    result = run(checkout, "install-dependencies", "lint")
    assert result.returncode == 2
    assert "WAVESMITH_TOOLCHAIN=system" in result.stderr


def test_an_unknown_toolchain_is_refused(checkout, monkeypatch):
    monkeypatch.setenv("WAVESMITH_TOOLCHAIN", "conda")
    result = run(checkout, "install-dependencies")
    assert result.returncode == 2
    assert "must be system or conda-forge" in result.stderr
