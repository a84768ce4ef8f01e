#pragma once

// IWYU pragma: begin_exports
#include "wavesmith/builder/amd.hpp"
#include "wavesmith/builder/assembly.hpp"
#include "wavesmith/builder/builder.hpp"
#include "wavesmith/builder/hopper.hpp"
#include "wavesmith/builder/math.hpp"
#include "wavesmith/builder/wave.hpp"
#include "wavesmith/codegen/compile.hpp"
#include "wavesmith/kernels/gemm.hpp"
#include "wavesmith/runtime/device.hpp"
// IWYU pragma: end_exports
