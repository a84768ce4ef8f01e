"""What may include what, and what leaves the shared library."""

import os
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PUBLIC = ROOT / "include/wavesmith"
# Each may use only those before it.
LAYERS = ["support", "target", "ir", "builder", "tile", "codegen", "sim", "runtime", "operator", "kernels"]


def includes_under(*folders):
    """(file, name) for every #include in them."""
    found = [
        (path.relative_to(ROOT), name)
        for folder in folders
        for path in sorted(folder.rglob("*"))
        if path.is_file()
        for name in re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', path.read_text(), re.MULTILINE)
    ]
    assert found
    return found


def layer_of(name):
    """None for a header that is not ours. wavesmith.hpp holds every layer, so it counts as the last."""
    if name == "wavesmith/wavesmith.hpp":
        return LAYERS[-1]
    folder = name.removeprefix("wavesmith/").split("/")[0]
    return folder if folder in LAYERS else None


def is_private(name):
    return layer_of(name) is not None and not name.startswith("wavesmith/")


def test_every_folder_is_a_layer():
    folders = {path.name for parent in (ROOT / "src", PUBLIC) for path in parent.iterdir() if path.is_dir()}
    assert folders == set(LAYERS)


def test_no_include_climbs_out_of_its_folder():
    assert [pair for pair in includes_under(ROOT / "src", PUBLIC, ROOT / "cli") if ".." in pair[1]] == []


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_uses_only_those_before_it(layer):
    later = LAYERS[LAYERS.index(layer) + 1 :]
    includes = includes_under(ROOT / "src" / layer, PUBLIC / layer)
    assert [(path, name) for path, name in includes if layer_of(name) in later] == []


def test_the_simulator_is_independent_of_tile():
    """Or a wrong layout could cancel itself out."""
    assert [pair for pair in includes_under(ROOT / "src/sim") if layer_of(pair[1]) == "tile"] == []


def test_only_codegen_includes_llvm():
    includes = includes_under(ROOT / "src", PUBLIC, ROOT / "cli")
    users = {path.parts[:2] for path, name in includes if re.match(r"(llvm|llvm-c|lld)/", name)}
    assert users == {("src", "codegen")}


def test_kernels_the_command_line_and_public_headers_use_public_headers_only():
    includes = includes_under(ROOT / "src/kernels", ROOT / "cli", PUBLIC)
    private = [
        (path, name)
        for path, name in includes
        if is_private(name) and not (path.is_relative_to("src/kernels") and layer_of(name) == "kernels")
    ]
    assert private == []


def test_the_library_keeps_llvm_to_itself():
    library = os.environ.get("WAVESMITH_LIBRARY", ROOT / "build/libwavesmith.so")
    exported = subprocess.check_output(["nm", "-D", "--defined-only", "--demangle", library], text=True)
    assert "wavesmith::compile(" in exported
    assert re.findall(r".*(?:llvm::|lld::| LLVM).*", exported) == []
    needed = re.findall(r"NEEDED +(\S+)", subprocess.check_output(["objdump", "-p", library], text=True))
    assert "libc.so.6" in needed
    assert [name for name in needed if re.search("LLVM|lld", name)] == []
