"""GPU kernels for AMD Instinct and NVIDIA Hopper, with a simulator for machines that have neither."""

from wavesmith import ops as ops
from wavesmith._check import check as check
from wavesmith._code import Epilogue as Epilogue
from wavesmith._code import ScoreRule as ScoreRule
from wavesmith._core import *  # noqa: F403
from wavesmith._jit import JitKernel as JitKernel
from wavesmith._jit import kernel as kernel
from wavesmith._jit_parameters import Const as Const
from wavesmith._jit_tuning import TunedKernel as TunedKernel
from wavesmith._jit_tuning import autotune as autotune
from wavesmith._operators import Operator as Operator
from wavesmith._operators import register_operator as register_operator
from wavesmith._packed import PackedWeights as PackedWeights
from wavesmith._reprs import install_reprs as _install_reprs
from wavesmith._rocm import prefer_pytorchs_hip as _prefer_pytorchs_hip
from wavesmith._tuples import Cell as Cell
from wavesmith._tuples import MmaShape as MmaShape
from wavesmith._tuples import Operand as Operand
from wavesmith._tuples import Place as Place
from wavesmith._tuples import Shape as Shape
from wavesmith._tuples import Steps as Steps
from wavesmith._tuples import TileIndex as TileIndex

gemm = ops.gemm
attention = ops.attention

_install_reprs()
_prefer_pytorchs_hip()
