"""Single instructions of sm_90a, and the tile helpers that need them. docs/hardware.md has their rules."""

from wavesmith._core.hopper import *  # noqa: F403
