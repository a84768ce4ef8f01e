/* Makes a plan by name from C, runs it, and checks the result. It links the full library.
 *
 *   run_operator [DEVICE] */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <wavesmith/wavesmith.h>

enum { rows = 3, columns = 40, elements = rows * columns };

static void check(wavesmith_status status) {
  if (status == WAVESMITH_OK) return;
  fprintf(stderr, "%s\n", wavesmith_last_error());
  exit(2);
}

static int count_wrong(const float* x, const wavesmith_buffer* result, double epsilon) {
  float y[elements];
  check(wavesmith_buffer_read(result, y, sizeof y));
  int wrong = 0;
  for (int start = 0; start < elements; start += columns) {
    double squares = 0;
    for (int i = start; i < start + columns; ++i) squares += x[i] * x[i];
    for (int i = start; i < start + columns; ++i)
      wrong += !(fabs(y[i] - x[i] / sqrt(squares / columns + epsilon)) < 1e-5);
  }
  return wrong;
}

int main(int argc, char** argv) {
  wavesmith_device* device = NULL;
  check(wavesmith_device_open(argc > 1 ? argv[1] : "auto", &device));

  float values[elements];
  for (int i = 0; i < elements; ++i) values[i] = (float)(i % 7 - 3);
  wavesmith_buffer* x = NULL;
  check(wavesmith_buffer_allocate(device, WAVESMITH_F32, elements, &x));
  check(wavesmith_buffer_write(x, values, sizeof values));

  /* The plan is made from the input and the attributes. The last place is for the output. */
  wavesmith_named_argument arguments[3] = {
      {"epsilon", WAVESMITH_REAL, .real = 0.5},
      {"x", WAVESMITH_TENSOR, .tensor = {x, 2, {rows, columns}, {columns, 1}}},
  };
  wavesmith_plan* plan = NULL;
  check(wavesmith_operator_plan(device, "rms_norm", arguments, 2, NULL, &plan));

  wavesmith_named_argument* output = &arguments[2];
  check(wavesmith_operator_output("rms_norm", arguments, 2, "y", output));
  wavesmith_buffer* y = NULL;
  check(wavesmith_buffer_allocate(device, output->element,
                                  output->tensor.extents[0] * output->tensor.strides[0], &y));
  output->tensor.buffer = y;

  /* A run needs only the tensors, as the plan remembers its attributes. */
  check(wavesmith_plan_run(plan, arguments + 1, 2, NULL, NULL));
  int wrong = count_wrong(values, y, 0.5);

  /* A run-time number can be overridden without compiling again. */
  arguments[0].real = 2;
  check(wavesmith_plan_run(plan, arguments, 3, NULL, NULL));
  wrong += count_wrong(values, y, 2);

  printf("%s, %s: %d wrong\n", wavesmith_device_target(device), wavesmith_plan_configuration(plan), wrong);
  wavesmith_plan_free(plan);
  wavesmith_buffer_free(x);
  wavesmith_buffer_free(y);
  wavesmith_device_free(device);
  return wrong > 0;
}
