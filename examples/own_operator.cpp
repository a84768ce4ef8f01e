// An operator that is defined outside the library. docs/adding-an-operator.md explains each part.
#include <cmath>

#include "tutorial/lesson.hpp"

namespace {

ws::Signature reglu_signature() {
  ws::Signature s;
  s.dtype("dtype", {ws::bf16, ws::f16, ws::f32});
  s.input("x", {"rows", "columns"}, "dtype", "The gate, followed by the up projection.").contiguous_rows();
  s.output("y", {"rows", {"half", "columns / 2"}}, "dtype", "The result.").contiguous_rows();
  s.real("gain", 1, "Multiplies the result.").at_run_time();
  s.require("columns % 2 == 0", "axis \"columns\" of \"x\" must be even, and it is {columns}.");
  s.shardings = {{{"rows"}}};
  return s;
}

std::vector<ws::BundleVariant> build_reglu(const ws::Target& target, const ws::Specialization& spec,
                                           const ws::Settings& configuration) {
  const int threads = configuration.get<int>("threads");
  const ws::Builder b("reglu", target, {.threads = threads});
  const ws::TensorParam x = b.tensor_param("x", {spec.dtype("x")});
  const ws::TensorParam y = b.tensor_param("y", {spec.dtype("y")});
  const ws::Value gain = b.param("gain", ws::f32);
  const ws::Value half = b.param("half_width", ws::i64);

  const ws::Value row = ws::cast(b.block_id(), ws::i64);
  b.for_range(ws::cast(b.thread_id(), ws::i64), half, threads, [&](const ws::Value& column) {
    const ws::Value from = x.data + row * x.strides[0] + column;
    const ws::Value gate = ws::cast(b.load(from), ws::f32), up = ws::cast(b.load(from + half), ws::f32);
    b.store(y.data + row * y.strides[0] + column, ws::cast(ws::max(gate, 0) * up * gain, spec.dtype("y")));
  });

  const ws::BundleLaunch launch{
      .kernel = b.finish(), .blocks = {"rows"}, .arguments = {{"half_width", "columns / 2"}}};
  return {{.name = "usual", .launches = {launch}}};
}

void compare_reglu(const ws::Call& call, ws::Comparison& comparison) {
  const ws::HostTensor& x = comparison.input("x");
  const std::int64_t half = call.axis("columns") / 2;
  const double gain = call.number("gain");
  const auto chosen = comparison.choose({call.axis("rows"), half}, 2);
  for (const std::int64_t i : chosen[0]) {
    for (const std::int64_t j : chosen[1]) {
      const double y = std::max(x(i, j), 0.0) * x(i, j + half) * gain;
      comparison.expect("y", {i, j}, {.value = y, .error = 0x1p-22 * std::abs(y)});
    }
  }
}

ws::Operator define_reglu() {
  return {.name = "reglu",
          .description = "y = gain · max(gate, 0) · up, where gate and up are the halves of each row of x.",
          .signature = reglu_signature(),
          .implementations = {{.name = "block for each row",
                               .rank = ws::among({"threads=256", "threads=128", "threads=512"}),
                               .build = build_reglu}},
          .reference = {.compute = compare_reglu,
                        .samples = {"rows=3 columns=600", "rows=2 columns=6 dtype=f32 gain=0.5"}}};
}

bool verify_reglu(const ws::Device& device) {
  const ws::Operator& reglu = ws::register_operator(define_reglu());
  for (const ws::Settings& sample : ws::samples_for(reglu, device.target())) {
    const ws::Call call = ws::with_sample_data(device, ws::sample_call(reglu, device.target(), sample));
    const ws::Plan plan(device, call);
    if (ws::verify(device, call, [&] { plan.run(call); }).wrong > 0) return false;
  }
  return true;
}

}  // namespace

int main(int argc, char** argv) { return run_lesson(argc, argv, verify_reglu); }
