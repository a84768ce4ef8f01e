"""Single instructions of NVIDIA's chips, and the tile helpers that need them. See docs/hardware.md."""

from wavesmith._core.hopper import *  # noqa: F403
