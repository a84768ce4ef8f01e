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
#include "wavesmith/kernels/norm.hpp"
#include "wavesmith/runtime/compile_cache.hpp"
#include "wavesmith/runtime/device.hpp"
#include "wavesmith/target/banks.hpp"
#include "wavesmith/tile/mma.hpp"
#include "wavesmith/tile/operand_reader.hpp"
#include "wavesmith/tile/persistent.hpp"
#include "wavesmith/tile/pinned_mma.hpp"
#include "wavesmith/tile/pipeline.hpp"
#include "wavesmith/tile/schedule.hpp"
#include "wavesmith/tile/staged_store.hpp"
// IWYU pragma: end_exports
