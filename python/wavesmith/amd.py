"""Single instructions of gfx942 and gfx950. docs/hardware.md has their rules."""

from wavesmith._core.amd import *  # noqa: F403
