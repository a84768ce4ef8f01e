"""GPU kernels for AMD Instinct and NVIDIA Hopper, with a simulator for machines that have neither."""

from wavesmith._core import *  # noqa: F403
