// The C++ spelling of tile values. tests/python/test_tile_values.py and test_tile_programs.py test what they
// do.
#include <cmath>
#include <numeric>

#include <fmt/core.h>

#include "common/devices.hpp"
#include "wavesmith/tile/tile.hpp"

namespace wavesmith::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

class TileValues : public OnDevice {
 protected:
  // Runs a kernel in place on a matrix of f32.
  [[nodiscard]] std::vector<double> transform(
      const std::vector<double>& values, std::int64_t rows, int blocks,
      const std::function<void(const Builder&, const TensorParam&)>& body, KernelOptions options = {}) const {
    const Device on = device().is_simulated() ? Device::open(GetParam(), {.sim = {.check = true}}) : device();
    const Builder b("transform", target(), options);
    body(b, b.tensor_param("x", {}));
    const Tensor x = Tensor::dense(on.upload(f32, values), {rows, std::ssize(values) / rows});
    on.load(b.finish()).launch({.blocks = blocks}, x);
    return x.buffer.values();
  }
};
WAVESMITH_TEST_ON(TileValues, "sim:gfx942", "sim:gfx950", "sim:sm_90a", "emu:gfx942", "emu:gfx950", "cuda",
                  "hip");

TEST_P(TileValues, SoftmaxLeavesThePaddingOut) {
  const auto softmax = [](const Builder& b, const TensorParam& tensor) {
    const Tile x = load(b, tensor, {b.block_id(), 0}, {1, 781}, {.fill = -INFINITY});
    const Tile e = exp(x - max(x, Axis::column));
    store(b, tensor, {b.block_id(), 0}, e / sum(e, Axis::column));
  };
  EXPECT_THAT(transform(std::vector<double>(1024, -500), 2, 2, softmax), Each(1.0 / 512));
}

TEST_P(TileValues, AVariableCarriesATileThroughALoop) {
  const auto running_sums = [](const Builder& b, const TensorParam& tensor) {
    TileVar carry = b.var(zeros(b, {1, 1}));
    b.for_range(0, ceil_div(tensor.extents[1], 2), [&](const Value& step) {
      const Tile x = load(b, tensor, {0, step}, {1, 2});
      store(b, tensor, {0, step}, carry + cumsum(x, Axis::column));
      carry += sum(x);
    });
  };
  EXPECT_THAT(transform({1, 2, 3, 4, 5}, 1, 1, running_sums), ElementsAre(1, 3, 6, 10, 15));
}

TEST_P(TileValues, AClusterSharesItsTilesInEachPass) {
  const int blocks = std::min(target().max_cluster, 2);
  const auto totals = [](const Builder& b, const TensorParam& tensor) {
    TileVar x = b.var(load(b, tensor, {b.block_id(), 0}, {1, 3}));
    const auto add_ends = [&] {
      const std::vector<Tile> all = gather_cluster(x);
      x += all.front() + 10 * all.back();
    };
    add_ends();
    b.for_range(0, b.constant(i32, 2), [&](const Value& /*pass*/) { add_ends(); });
    store(b, tensor, {b.block_id(), 0}, x);
  };
  const std::vector<double> x =
      transform({1, 0, 0, 0, 1, 0}, 2, blocks, totals, {.threads = 64, .cluster = blocks});
  if (blocks == 1) {
    EXPECT_THAT(x, ElementsAre(1728, 0, 0, 0, 1, 0));
  } else {
    EXPECT_THAT(x, ElementsAre(158, 1570, 0, 157, 1571, 0));
  }
}

TEST(TileErrors, NameTheLineAndAWayOut) {
  const Builder b("mistakes", Target::named("gfx942"));
  const Tile wide = zeros(b, {4, 8});
  const auto expect_refusal = [](const std::function<Tile()>& make, const char* pattern, int line) {
    EXPECT_THAT(error_of(make),
                testing::ContainsRegex(fmt::format("^tile_values_test.cpp:{}: .*{}", line, pattern)));
  };
  expect_refusal([&] { return wide + transpose(wide); }, "do not broadcast.*`reshape`", __LINE__);
  expect_refusal([&] { return zeros(b, {1024, 1024}); }, "for the registers.*smaller tiles", __LINE__);

  Tile total = wide;
  const auto add_in_a_loop = [&] {
    b.for_range(0, b.block_id(), [&](const Value& /*i*/) { total = total + 1; });
  };
  EXPECT_THAT(error_of(add_in_a_loop), HasSubstr("b.var("));
}

}  // namespace
}  // namespace wavesmith::test
