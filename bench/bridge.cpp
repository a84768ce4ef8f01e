// C functions through which bridge.py runs our kernels on PyTorch's memory and streams, so that both sides of
// a comparison share their inputs and their process. Each gives null, or the message of what went wrong.
#include <array>
#include <list>

#include "wavesmith/kernels/norm.hpp"
#include "wavesmith/kernels/paged_decode.hpp"
#include "wavesmith/kernels/tuning.hpp"

namespace ws = wavesmith;

// A tensor with no negative stride. Where one is left out, its rank is 0.
struct Array {
  void* data;
  const char* element;
  std::int64_t rank;
  std::array<std::int64_t, 4> extents;
  std::array<std::int64_t, 4> strides;
};

// Queues a compiled kernel on arrays like those that it was planned for.
using Plan = std::function<void(const Array* arrays, const ws::Stream& stream)>;

struct Connection {
  ws::Device device;
  std::list<Plan> plans;

  [[nodiscard]] std::optional<ws::Tensor> tensor(const Array& array) const {
    if (array.rank == 0) return std::nullopt;
    std::int64_t span = 1;
    for (int axis = 0; axis < array.rank; ++axis)
      span += (array.extents.at(axis) - 1) * array.strides.at(axis);
    return ws::Tensor{device.wrap(array.data, ws::scalar_named(array.element), span),
                      {array.extents.begin(), array.extents.begin() + array.rank},
                      {array.strides.begin(), array.strides.begin() + array.rank}};
  }

  [[nodiscard]] ws::Buffer buffer(const Array& array) const {
    return tensor(array).value_or(ws::Tensor()).buffer;
  }
};

namespace {

const char* guarded(const std::function<void()>& work) try {
  work();
  return nullptr;
} catch (const std::exception& error) {
  thread_local std::string message;
  message = error.what();
  return message.c_str();
}

}  // namespace

extern "C" {

const char* open_connection(const char* device, Connection** connection) {
  return guarded([&] { *connection = new Connection{ws::Device::open(device)}; });
}

void close_connection(Connection* connection) { delete connection; }

// The arrays are x, y, the weight, the bias, the residual and the sum.
const char* plan_norm(Connection* connection, const Array* arrays, int kind, int threads_per_row,
                      Plan** made) {
  const auto arguments = [connection](const Array* given) {
    return ws::NormArguments{connection->tensor(given[0]).value(), connection->tensor(given[1]).value(),
                             connection->buffer(given[2]),         connection->buffer(given[3]),
                             connection->tensor(given[4]),         connection->tensor(given[5])};
  };
  return guarded([&] {
    const ws::NormPlan plan(connection->device,
                            ws::NormSpec::of(static_cast<ws::Norm>(kind), arguments(arrays)),
                            {threads_per_row});
    *made = &connection->plans.emplace_back(
        [=](const Array* given, const ws::Stream& stream) { plan.run(arguments(given), stream); });
  });
}

// The arrays are Q, K, V and O.
const char* plan_attention(Connection* connection, const Array* arrays, int causal, Plan** made) {
  const auto arguments = [connection](const Array* given) {
    const auto tensor = [&](int i) { return connection->tensor(given[i]).value(); };
    return ws::AttentionArguments{tensor(0), tensor(1), tensor(2), tensor(3)};
  };
  return guarded([&] {
    const ws::AttentionPlan plan(connection->device, ws::AttentionSpec::of(arguments(arrays)),
                                 {.causal = causal != 0 ? ws::Causal::last_key : ws::Causal::none});
    *made = &connection->plans.emplace_back(
        [=](const Array* given, const ws::Stream& stream) { plan.run(arguments(given), stream); });
  });
}

// The arrays are Q, K, V, O, the page table and the lengths.
const char* plan_decode(Connection* connection, const Array* arrays, Plan** made) {
  const auto arguments = [connection](const Array* given) {
    const auto tensor = [&](int i) { return connection->tensor(given[i]).value(); };
    return ws::PagedDecodeArguments{tensor(0), tensor(1), tensor(2), tensor(3), tensor(4), tensor(5).buffer};
  };
  return guarded([&] {
    const ws::PagedDecodePlan plan(connection->device, ws::PagedDecodeSpec::of(arguments(arrays)));
    *made = &connection->plans.emplace_back(
        [=](const Array* given, const ws::Stream& stream) { plan.run(arguments(given), stream); });
  });
}

// The arrays are A, B, C and the group sizes.
const char* plan_gemm(Connection* connection, const Array* arrays, int tunes, Plan** made) {
  const auto arguments = [connection](const Array* given) {
    return ws::GemmArguments{.a = connection->tensor(given[0]).value(),
                             .b = connection->tensor(given[1]).value(),
                             .c = connection->tensor(given[2]).value(),
                             .group_sizes = connection->buffer(given[3])};
  };
  return guarded([&] {
    const ws::GemmSpec spec = ws::GemmSpec::of(arguments(arrays));
    if (tunes != 0) ws::tune_gemm(connection->device, spec, arguments(arrays));
    const ws::GemmPlan plan(connection->device, spec);
    *made = &connection->plans.emplace_back(
        [=](const Array* given, const ws::Stream& stream) { plan.run(arguments(given), stream); });
  });
}

const char* run_plan(Connection* connection, const Array* arrays, const Plan* plan, void* stream) {
  return guarded([&] { (*plan)(arrays, connection->device.wrap_stream(stream)); });
}

}  // extern "C"
