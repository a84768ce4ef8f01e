// Loops and divisions whose signs only the device knows, and `wave_id` where lanes are missing.
#include <climits>

#include "builder/refusal.hpp"

namespace wavesmith::test {
namespace {

class RunTimeSigns : public OnDevice {
 public:
  // Gives each thread a row of `rows`, and returns what the threads compute.
  std::vector<std::int64_t> evaluate(
      const std::vector<std::array<int, 3>>& rows,
      const std::function<Value(const Builder&, const Value&, const Value&, const Value&)>& compute) const {
    const Builder b("k", target(), {.threads = static_cast<int>(rows.size())});
    const Value row = b.param("rows", pointer_to(i32)) + b.thread_id() * 3;
    const Value result = compute(b, b.load(row), b.load(row + 1), b.load(row + 2));
    b.store(b.param("out", pointer_to(i64)) + b.thread_id(), cast(result, i64));
    std::vector<int> flat;
    for (const auto& numbers : rows) flat.insert(flat.end(), numbers.begin(), numbers.end());
    const Buffer out = device().allocate(i64, std::ssize(rows));
    device().load(b.finish()).launch({}, device().upload(flat), out);
    return out.download<std::int64_t>();
  }
};

// Depends on the indices and on their order.
Value digest_of_indices(const Builder& b, const Value& begin, const Value& end, const Value& step) {
  Var digest = b.var(b.constant(i64, 0));
  b.for_range(begin, end, step, [&](const Value& i) { digest = digest * 3 + cast(i, i64) + 1; });
  return digest;
}

TEST_P(RunTimeSigns, LoopsCountEitherWayAndNeverWrap) {
  const std::vector<std::array<int, 3>> rows = {{10, 0, -2},
                                                {0, 10, -2},
                                                {10, 0, 2},
                                                {0, 10, 3},
                                                {3, -4, -1},
                                                {5, 5, 0},
                                                {INT_MAX - 5, INT_MAX, 4},
                                                {INT_MIN + 5, INT_MIN, -4},
                                                {INT_MAX, INT_MIN, -INT_MAX},
                                                {INT_MIN, INT_MAX, INT_MAX}};
  std::vector<std::int64_t> expected;
  for (const auto [begin, end, step] : rows) {
    std::int64_t digest = 0;
    for (std::int64_t i = begin; step > 0 ? i < end : i > end; i += step) digest = digest * 3 + i + 1;
    expected.push_back(digest);
  }
  EXPECT_EQ(evaluate(rows, digest_of_indices), expected);
}

TEST_P(RunTimeSigns, CeilDivRoundsUpward) {
  const std::vector<std::array<int, 3>> rows = {{7, -3, -2},
                                                {-7, 3, -2},
                                                {-7, -3, 3},
                                                {7, 3, 3},
                                                {6, -3, -2},
                                                {0, -3, 0},
                                                {1, -3, 0},
                                                {-1, -3, 1},
                                                {INT_MAX, 2, 1 << 30},
                                                {INT_MIN, INT_MAX, -1}};
  const auto quotients = evaluate(rows, [](const Builder&, const Value& count, const Value& size,
                                           const Value&) { return ceil_div(count, size); });
  const Builder b("constants", target());
  for (std::size_t i = 0; i < rows.size(); ++i) {
    const auto [count, size, right] = rows[i];
    EXPECT_EQ(quotients[i], right) << count << " / " << size;
    EXPECT_EQ(ceil_div(count, size), right);
    EXPECT_EQ(known_integer(ceil_div(b.constant(i32, count), size)), right);
  }
}

TEST_P(RunTimeSigns, WaveIdNeedsNoOtherLane) {
  for (const int threads : {128, 100}) {
    const auto ids = evaluate(std::vector<std::array<int, 3>>(threads), [](const Builder& b, auto&&...) {
      Var id = b.var(-1);
      b.when(b.lane_id() == 1, [&] { id = b.thread_id() / b.target().wave_size, id += b.wave_id(); });
      return id.value();
    });
    for (int thread = 0; thread < threads; ++thread)
      EXPECT_EQ(ids[thread], thread % target().wave_size == 1 ? thread / target().wave_size * 2 : -1);
  }
}

WAVESMITH_TEST_ON(RunTimeSigns, "sim:gfx950", "sim:sm_90a", "emu:gfx942", "cuda", "hip");

TEST(StepOfZero, IsReportedEitherWay) {
  const Device device = Device::open("sim:gfx950");
  const Builder b("k", device.target());
  const Value begin = b.param("begin", i32), step = b.param("step", i32);
  b.for_range(begin, 5, step, [](const Value&) {});
  const Program program = device.load(b.finish());
  expect_parts(error_of([&] { program.launch({}, 0, 0); }, Error::Kind::fault), {"step", "is 0"});
  expect_parts(error_of([&] { program.launch({}, 9, 0); }, Error::Kind::fault), {"9 to 5 has a step of 0"});
}

TEST(KnownSigns, CostNothing) {
  const Builder b("k", Target::named("gfx950"));
  const Value out = b.param("out", pointer_to(i64));
  const Value step = cast(b.grid_size(), i64) * 256;
  b.for_range(b.global_thread_id(), 1000, step, [&](const Value& i) { b.store(out, ceil_div(i, step)); });
  const std::string text = b.finish().to_string();
  EXPECT_THAT(text, testing::Not(testing::ContainsRegex("select|bit_xor|expect")));
}

TEST(QuotientsThatDoNotExist, AreRefused) {
  const Builder b("k", Target::named("gfx950"));
  EXPECT_REFUSED(ceil_div(1, 0), "divide by 0");
  EXPECT_REFUSED(ceil_div(INT64_MIN, -1), "does not fit");
  EXPECT_REFUSED(b.constant(i32, INT_MIN) / -1, "does not fit");
  EXPECT_EQ(known_integer(b.constant(u64, UINT64_MAX)), std::nullopt);
}

}  // namespace
}  // namespace wavesmith::test
