"""Single instructions of AMD's chips. docs/hardware.md has their rules."""

from wavesmith._core.amd import *  # noqa: F403
