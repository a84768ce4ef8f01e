/* Runs two bundles from C, linked to the small library alone, and checks their results.
 *
 *   wavesmith compile gemm --target gfx942 --shape 4096x192x256 --emit bundle -o gemm
 *   python examples/python/tune_and_bundle.py saxpy
 *   run_bundles gemm saxpy 1 40 300
 *
 * Each number is an M to run the GEMM with; saxpy gets 37 times as many elements. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <wavesmith/wavesmith.h>

enum { n = 192, k = 256 };

static void check(wavesmith_status status) {
  if (status == WAVESMITH_OK) return;
  fprintf(stderr, "%s\n", wavesmith_last_error());
  exit(2);
}

/* Small integers, whose sums are exact in any order. */
static float number_at(int64_t index) { return (float)(index * 7919 % 13 - 6); }

/* A buffer of f32 or bf16 that holds `number_at(first)` and those after it. */
static wavesmith_buffer* numbers(const wavesmith_device* device, wavesmith_scalar element, int64_t first,
                                 int64_t count) {
  const size_t size = element == WAVESMITH_F32 ? 4 : 2;
  char* bytes = malloc(count * size + 1);
  for (int64_t i = 0; i < count; ++i) {
    const float value = number_at(first + i);
    memcpy(bytes + i * size, (const char*)&value + 4 - size, size); /* A bf16 is the upper half of an f32. */
  }
  wavesmith_buffer* buffer = NULL;
  check(wavesmith_buffer_allocate(device, element, count, &buffer));
  check(wavesmith_buffer_write(buffer, bytes, count * size));
  free(bytes);
  return buffer;
}

static float* download(const wavesmith_buffer* buffer, int64_t count) {
  float* values = malloc(count * sizeof(float) + 1);
  check(wavesmith_buffer_read(buffer, values, count * sizeof(float)));
  return values;
}

/* Gives the count of wrong elements, like the next. */
static int64_t multiply(const wavesmith_device* device, const wavesmith_bundle* gemm, int64_t m) {
  wavesmith_buffer* a = numbers(device, WAVESMITH_BF16, 0, m * k);
  wavesmith_buffer* weights = numbers(device, WAVESMITH_BF16, 5, n * k);
  wavesmith_buffer* c = numbers(device, WAVESMITH_F32, 0, m * n);
  const wavesmith_argument arguments[] = {
      {WAVESMITH_TENSOR, .tensor = {a, 2, {m, k}, {k, 1}}},
      {WAVESMITH_TENSOR, .tensor = {weights, 2, {k, n}, {1, k}}}, /* Stored N by K. */
      {WAVESMITH_TENSOR, .tensor = {c, 2, {m, n}, {n, 1}}},
      {WAVESMITH_REAL, .real = 1}, /* alpha */
  };
  check(wavesmith_bundle_run(gemm, arguments, 4, NULL, NULL));

  float* found = download(c, m * n);
  int64_t wrong = 0;
  for (int64_t i = 0; i < m * n; ++i) {
    float sum = 0;
    for (int j = 0; j < k; ++j) sum += number_at(i / n * k + j) * number_at(5 + i % n * k + j);
    wrong += found[i] != sum;
  }
  free(found);
  wavesmith_buffer_free(a);
  wavesmith_buffer_free(weights);
  wavesmith_buffer_free(c);
  return wrong;
}

static int64_t add_scaled(const wavesmith_device* device, const wavesmith_bundle* saxpy, int64_t count) {
  wavesmith_buffer* x = numbers(device, WAVESMITH_F32, 0, count);
  wavesmith_buffer* y = numbers(device, WAVESMITH_F32, 3, count);
  const wavesmith_argument arguments[] = {
      {WAVESMITH_BUFFER, .buffer = x}, {WAVESMITH_BUFFER, .buffer = y}, {WAVESMITH_REAL, .real = 2.5}};
  check(wavesmith_bundle_run(saxpy, arguments, 3, NULL, NULL));

  float* found = download(y, count);
  int64_t wrong = 0;
  for (int64_t i = 0; i < count; ++i) wrong += found[i] != 2.5F * number_at(i) + number_at(3 + i);
  free(found);
  wavesmith_buffer_free(x);
  wavesmith_buffer_free(y);
  return wrong;
}

int main(int argc, char** argv) {
  if (argc < 4) {
    fprintf(stderr, "usage: run_bundles GEMM_FOLDER SAXPY_FOLDER M...\n");
    return 2;
  }
  wavesmith_device* device = NULL;
  wavesmith_bundle* gemm = NULL;
  wavesmith_bundle* saxpy = NULL;
  check(wavesmith_device_open("auto", &device));
  check(wavesmith_bundle_open(device, argv[1], &gemm));
  check(wavesmith_bundle_open(device, argv[2], &saxpy));

  int status = 0;
  for (int i = 3; i < argc; ++i) {
    const long long m = strtoll(argv[i], NULL, 10);
    if (m < 0 || m > 1000000) {
      fprintf(stderr, "this example takes an M of 0 to 1000000, not %s\n", argv[i]);
      return 2;
    }
    const long long wrong = multiply(device, gemm, m) + add_scaled(device, saxpy, 37 * m);
    printf("%s, M = %lld: %lld wrong\n", wavesmith_device_target(device), m, wrong);
    if (wrong > 0) status = 1;
  }
  wavesmith_bundle_free(gemm);
  wavesmith_bundle_free(saxpy);
  wavesmith_device_free(device);
  return status;
}
