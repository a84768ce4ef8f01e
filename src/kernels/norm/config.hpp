#pragma once

#include "wavesmith/kernels/norm.hpp"

namespace wavesmith::kernels {

// Columns are counted in 32 bits, with room to step past the end.
constexpr std::int64_t max_norm_columns = 1 << 30;

// How rows are dealt out. Neighbouring threads take neighbouring vectors.
struct NormConfig {
  int threads;
  int threads_per_row;
  int held_vectors;  // What a thread keeps in registers.
  bool rereads;      // Whether a row may be longer than that. Its rest is then read again for each pass.
};

// Throws if the spec or the options are not valid.
NormConfig choose_norm_config(const NormSpec& spec, const NormOptions& options);

const char* norm_name(Norm kind);
const Operator& norm_operator(Norm kind);
// The specialisations of all three operators hold a `NormSpec`.
Specialization norm_specialization(const Bindings& like, const NormSpec& spec);
Reference norm_reference(Norm kind);

}  // namespace wavesmith::kernels
