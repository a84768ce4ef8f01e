// Kernels that exercise the ABI and the memories. They need none of HIP's headers.
#define KERNEL extern "C" __attribute__((global)) void
#define DEVICE __attribute__((device))
#define SHARED __attribute__((shared))

DEVICE static int thread() { return __builtin_amdgcn_workitem_id_x(); }

DEVICE static void barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

// Sizes come from the hidden arguments and from the dispatch packet.
KERNEL coordinates(int* out) {
  const auto* counts = (const __attribute__((address_space(4))) int*)__builtin_amdgcn_implicitarg_ptr();
  const int x = __builtin_amdgcn_workgroup_id_x() * __builtin_amdgcn_workgroup_size_x() + thread();
  const int y = __builtin_amdgcn_workgroup_id_y() * __builtin_amdgcn_workgroup_size_y() + __builtin_amdgcn_workitem_id_y();
  const int z = __builtin_amdgcn_workgroup_id_z() * __builtin_amdgcn_workgroup_size_z() + __builtin_amdgcn_workitem_id_z();
  out[(z * __builtin_amdgcn_grid_size_y() + y) * __builtin_amdgcn_grid_size_x() + x] =
      x + 100 * y + 10000 * z + 1000000 * counts[2];
}

// The last wave leaves before the barriers.
KERNEL tree_sum(const float* in, float* out) {
  extern SHARED float sums[];
  if (thread() >= 256) return;
  sums[thread()] = in[__builtin_amdgcn_workgroup_id_x() * 256 + thread()];
  for (int step = 128; step > 0; step /= 2) {
    barrier();
    if (thread() < step) sums[thread()] += sums[thread() + step];
  }
  if (thread() == 0) out[__builtin_amdgcn_workgroup_id_x()] = sums[0];
}

KERNEL histogram(const unsigned char* in, int* bins, long long* lowest, double* total) {
  SHARED int local[256];
  local[thread()] = 0;
  barrier();
  const int value = in[__builtin_amdgcn_workgroup_id_x() * 256 + thread()];
  __hip_atomic_fetch_add(&local[value], 1, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_WORKGROUP);
  __hip_atomic_fetch_min(lowest + value % 4, -1LL * value << 33, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
  __hip_atomic_fetch_add(total + value % 2, 0.5 * value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
  barrier();
  __hip_atomic_fetch_add(bins + thread(), local[thread()], __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

// An array in scratch memory, and a vector in registers that is indexed at run time.
KERNEL insertion_sort(short* rows, int pick) {
  short row[100];
  for (int i = 0; i < 100; ++i) {
    const short value = rows[thread() * 100 + i];
    int at = i;
    for (; at > 0 && row[at - 1] > value; --at) row[at] = row[at - 1];
    row[at] = value;
  }
  int __attribute__((ext_vector_type(32))) first;
  for (int i = 0; i < 32; ++i) first[i] = row[i];
  first[pick] = first[pick + 1];
  for (int i = 0; i < 100; ++i) rows[thread() * 100 + i] = i < 32 ? first[i] : row[i];
}

DEVICE __attribute__((noinline)) int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }
DEVICE __attribute__((noinline)) int prime(int n) {
  static constexpr int primes[] = {2, 3, 5, 7, 11, 13, 17, 19, 23, 29};
  return primes[n];
}
DEVICE int (*functions[])(int) = {fibonacci, prime};
DEVICE __attribute__((noinline)) void put(int* anywhere, int value) { *anywhere = value; }

// Recursion, function pointers that need relocation, constant data, and flat pointers into all three memories.
KERNEL calls(int* out) {
  SHARED int in_lds[64];
  int on_the_stack = 0;
  int* const places[] = {out + thread(), in_lds + thread(), &on_the_stack};
  int* place = places[thread() % 3];
  put(place, functions[thread() % 2](thread() % 10));
  put(out + thread(), *place + 1000);
}

// Each block waits for the next, so all must be resident at once.
KERNEL relay(int* flags, int* values, int last) {
  const int block = __builtin_amdgcn_workgroup_id_x();
  while (block != last && __hip_atomic_load(flags + block + 1, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_AGENT) == 0)
    __builtin_amdgcn_s_sleep(1);
  values[block] = values[block + 1] + 1;
  __hip_atomic_store(flags + block, 1, __ATOMIC_RELEASE, __HIP_MEMORY_SCOPE_AGENT);
}
