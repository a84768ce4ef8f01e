#pragma once

// The library is built for any x86-64. The simulators' innermost loops are built a second time for AVX2. No
// operation is fused or reordered there, so the results are the same.
namespace wavesmith::sim {

#ifdef __x86_64__
template <typename Work>
[[gnu::target("avx2,bmi,bmi2"), gnu::flatten]] void call_with_avx2(const Work& work) {
  work();
}
#endif

// Calls `work`, with all that it can inline, in the widest form that this CPU runs.
template <typename Work>
void with_wide_vectors(const Work& work) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2")) return call_with_avx2(work);
#endif
  work();
}

}  // namespace wavesmith::sim
