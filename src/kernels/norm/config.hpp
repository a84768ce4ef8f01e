#pragma once

#include "wavesmith/kernels/norm.hpp"

namespace wavesmith::kernels {

// Columns are counted in 32 bits, with room to step past the end.
constexpr std::int64_t max_norm_columns = 1 << 30;

// How rows are dealt out. Neighbouring threads take neighbouring vectors.
struct NormConfig {
  int threads;
  int threads_per_row;
  int blocks_per_row;  // They form a cluster, and each takes one stretch of the row.
  int block_columns;   // The length of that.
  int held_vectors;    // What a thread keeps in registers.
  bool rereads;        // Whether a row may be longer than that. Its rest is then read again for each pass.
  int prefetch_kib;    // As in `NormOptions`.
};

// These throw if the spec or the options are not valid.
void check_norm_spec(const NormSpec& spec);
NormConfig choose_norm_config(const Target& target, const NormSpec& spec, const NormOptions& options);

const char* norm_name(Norm kind);
const Operator& norm_operator(Norm kind);
// The signatures of the gradients have the same axes "rows" and "columns", and the same variable "dtype".
void require_norm_sizes(Signature& s, std::string_view matrix);
// The elements to an access that all the call's tensors allow.
int widest_norm_vector(const Call& call);
// The specialisations of all three operators hold a `NormSpec`.
Specialization norm_specialization(const Bindings& like, const NormSpec& spec);
Reference norm_reference(Norm kind);

}  // namespace wavesmith::kernels
