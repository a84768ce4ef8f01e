#include <sys/mman.h>

#include "kernels/attention_reference.hpp"

namespace wavesmith::test {
namespace {

using testing::Each;
using testing::HasSubstr;

struct DecodeCase {
  std::vector<int> lengths = {70};
  int heads = 4;
  int key_heads = 1;
  int head_size = 64;
  int page_size = 16;
  Scalar element = bf16;
  std::optional<Scalar> cache_element = {};
  bool keys_outside_heads = true;
  float k_scale = 1;
  float v_scale = 1;
  PagedDecodeOptions options = {};
  std::function<double(double score, int head, int distance)> rule =
      nullptr;  // What the options' rules mean.
};

// The pages are shuffled. Keys past a sequence's end are NaN, and so is a page to spare; entries past it are
// -1.
class Problem {
 public:
  explicit Problem(DecodeCase given)
      : c_(std::move(given)),
        width_(ceil_div(std::ranges::max(c_.lengths), c_.page_size) + 1),
        table_(width_ * c_.lengths.size(), -1),
        q_(c_.element, {std::ssize(c_.lengths), c_.heads, c_.head_size}, {0, 1}),
        k_(c_.cache_element.value_or(c_.element),
           {std::ssize(table_), c_.key_heads, c_.page_size, c_.head_size},
           c_.keys_outside_heads ? std::vector{0, 2, 1} : std::vector{0, 1, 2}),
        v_(k_),
        o_(c_.element, q_.extents, {1, 0}, 3) {
    std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the cases must repeat.
    std::vector<int> pages(table_.size());
    std::iota(pages.begin(), pages.end(), 0);
    std::ranges::shuffle(pages, random);
    for (int sequence = 0; sequence < q_.extents[0]; ++sequence) {
      for (int head = 0; head < c_.heads; ++head) q_.randomize_row(q_.row(sequence, head), random);
      for (int key = 0; key < c_.lengths[sequence]; ++key) {
        const std::int64_t entry = sequence * width_ + key / c_.page_size;
        table_[entry] = pages[entry];
        for (int head = 0; head < c_.key_heads; ++head) {
          for (HostTensor* cache : {&k_, &v_}) cache->randomize_row(cache_row(sequence, head, key), random);
        }
      }
    }
  }

  [[nodiscard]] PagedDecodeArguments upload(const Device& device) const {
    return {.q = q_.upload(device),
            .k = k_.upload(device),
            .v = v_.upload(device),
            .o = o_.upload(device),
            .page_table = Tensor::dense(device.upload(table_), {q_.extents[0], width_}),
            .lengths = device.upload(c_.lengths),
            .k_scale = c_.k_scale,
            .v_scale = c_.v_scale,
            .log_sum_exp = device.allocate(f32, q_.extents[0] * c_.heads)};
  }

  void expect_right(const PagedDecodeArguments& done) const {
    const std::vector<double> output = done.o.buffer.values();
    const std::vector<double> log_sums = done.log_sum_exp.values();
    for (int i = 0; i < std::ssize(log_sums); ++i) {
      const int sequence = i / c_.heads;
      const int head = i % c_.heads;
      std::vector<KeyAndValue> keys;
      for (int key = 0; key < c_.lengths[sequence]; ++key) {
        const std::int64_t row = cache_row(sequence, head / (c_.heads / c_.key_heads), key);
        keys.push_back({&k_.values[row], &v_.values[row]});
      }
      const auto score = [&](double dot, int key) {
        const double scaled = dot * c_.k_scale / std::sqrt(c_.head_size);
        return c_.rule ? c_.rule(scaled, head, c_.lengths[sequence] - 1 - key) : scaled;
      };
      ASSERT_TRUE(attends(&output[o_.row(sequence, head)], log_sums[i], &q_.values[q_.row(sequence, head)],
                          keys, c_.head_size, c_.element, score, c_.v_scale))
          << "sequence " << sequence << ", head " << head;
    }
    const auto written = std::ranges::count_if(output, [](double x) { return !std::isnan(x); });
    EXPECT_EQ(written, std::ssize(log_sums) * c_.head_size) << "the gaps of O must stay as they were";
  }

 private:
  [[nodiscard]] std::int64_t cache_row(int sequence, int head, int key) const {
    return k_.row(table_[sequence * width_ + key / c_.page_size], head, key % c_.page_size);
  }

  DecodeCase c_;
  std::int64_t width_;
  std::vector<int> table_;
  HostTensor q_, k_, v_, o_;
};

class PagedDecode : public OnCheckedDevice {
 protected:
  std::vector<double> expect_right(const DecodeCase& given, SimOptions options = {}) const {
    const Device on = checked(options);
    const Problem problem(given);
    const PagedDecodeArguments arguments = problem.upload(on);
    paged_decode(on, arguments, given.options);
    problem.expect_right(arguments);
    return arguments.log_sum_exp.values();
  }
};
WAVESMITH_TEST_ON(PagedDecode, "sim:gfx942", "sim:gfx950", "sim:sm_90a", "emu:gfx942", "emu:gfx950", "cuda",
                  "hip");

TEST_P(PagedDecode, MatchesF64ForSequencesOfAnyLength) {
  expect_right({.lengths = {17, 0, 270, 1}, .heads = 4, .key_heads = 2, .head_size = 128});
}

// Up to 32 sequences schedule themselves, and more have a planner.
TEST_P(PagedDecode, SplitsUnevenSequencesWithAndWithoutThePlanner) {
  for (const int batch : {32, 33}) {
    std::vector<int> lengths(batch, 1);
    lengths[0] = 0;
    lengths[7] = 65;
    lengths.back() = 300;
    expect_right({.lengths = lengths, .heads = 1, .head_size = 8});
  }
}

TEST_P(PagedDecode, TakesAnyPagesHeadsAndGroups) {
  expect_right({.heads = 1, .head_size = 256, .page_size = 48, .element = f16, .keys_outside_heads = false});
  expect_right({.lengths = {40}, .heads = 70, .head_size = 8, .page_size = 7});
}

TEST_P(PagedDecode, WalksATableLongerThanABlockHolds) {
  expect_right({.lengths = {1100}, .heads = 1, .head_size = 8, .page_size = 1, .options = {.splits = 1}});
}

TEST_P(PagedDecode, ReadsACacheOfFp8) {
  expect_right({.head_size = 128, .cache_element = target().native_e4m3, .k_scale = 0.5, .v_scale = 3});
  // A step of 16 keys gives a lane too few bytes of V for one of gfx950's transposed reads.
  expect_right({.lengths = {20}, .cache_element = target().native_e4m3, .options = {.tile_keys = 16}});
  expect_right({.head_size = 24, .element = f16, .cache_element = target().native_e5m2});
}

TEST_P(PagedDecode, MergesManySplitsRepeatably) {
  const DecodeCase given{.lengths = {300}, .heads = 2, .head_size = 16, .options = {.splits = 70}};
  EXPECT_EQ(expect_right(given, {.seed = 1}), expect_right(given, {.seed = 2, .resident = 3}));
}

// On emu:gfx950 this also holds the waits for LDS reads that lie before a copy into LDS, which LLVM 22
// miscounts.
TEST_P(PagedDecode, TakesRules) {
  const auto meaning = [](double score, int head, int distance) {
    return distance > 40 ? masked : score - std::exp2(-2 * (head + 1)) * distance;
  };
  expect_right({.lengths = {150, 20}, .options = {.rules = {sliding_window(40), alibi(4)}}, .rule = meaning});
}

TEST_P(PagedDecode, ReachesBothEndsOfAPoolOfSixGiB) {
  constexpr std::int64_t page = 16L * 64;
  constexpr std::int64_t pages = (6LL << 30) / (2 * page);
  // Only the pages that are touched take memory.
  const std::shared_ptr<void> memory(mmap(nullptr, 2 * page * pages, PROT_READ | PROT_WRITE,
                                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0),
                                     [](void* start) { munmap(start, 2 * page * pages); });
  ASSERT_NE(memory.get(), MAP_FAILED);
  const Buffer pool = device().is_simulated() ? device().wrap(memory.get(), bf16, page * pages)
                                              : device().allocate(bf16, page * pages);
  pool.slice(0, page).write(encode(bf16, std::vector<double>(page, 1)));
  pool.slice((pages - 1) * page, page).write(encode(bf16, std::vector<double>(page, 3)));
  const Tensor cache = Tensor::dense(pool, {pages, 1, 16, 64});
  const Tensor o = Tensor::dense(device().allocate(bf16, 64), {1, 1, 64});
  paged_decode(device(),
               {Tensor::dense(device().upload(bf16, std::vector<double>(64)), {1, 1, 64}), cache, cache, o,
                Tensor::dense(device().upload<int>({pages - 1, 0}), {1, 2}), device().upload<int>({32})});
  EXPECT_THAT(o.buffer.values(), Each(2));
}

// The simulator says what is wrong. Machine code spoils that sequence, and no other.
TEST_P(PagedDecode, NeverFollowsABadPageOrLength) {
  const Problem problem({.lengths = {20, 20}, .heads = 1, .head_size = 8});
  const auto expect_caught = [&](int page, int length, const std::string& message) {
    const Device on = checked();
    PagedDecodeArguments arguments = problem.upload(on);
    std::vector<int> table = arguments.page_table.buffer.download<int>();
    if (page != 0) table[4] = page;
    arguments.page_table.buffer = on.upload(table);
    arguments.lengths = on.upload<int>({20, length});
    if (on.is_simulated()) {
      EXPECT_THAT(error_of([&] { paged_decode(on, arguments); }, Error::Kind::fault), HasSubstr(message));
      return;
    }
    paged_decode(on, arguments);
    const std::vector<double> output = arguments.o.buffer.values();
    EXPECT_FALSE(std::isnan(output[0]));
    EXPECT_TRUE(std::isnan(output[arguments.o.strides[0]]));
  };
  expect_caught(6, 20, "entry 1 of sequence 1's page table is 6, and the KV cache has 6 pages");
  expect_caught(-1, 20, "entry 1 of sequence 1's page table is -1");
  expect_caught(0, 49, "sequence 1 has a KV length of 49, and its pages allow 0 to 48");
  expect_caught(0, -5, "sequence 1 has a KV length of -5");
}

TEST_P(PagedDecode, MatchesF64OnLongContexts) {
  if (device().is_simulated() && !is_long_run()) GTEST_SKIP() << "for a GPU, or a long run";
  expect_right({.lengths = {9000, 4096, 33}, .heads = 8, .key_heads = 2, .head_size = 128});
  expect_right(
      {.lengths = {9000}, .head_size = 128, .cache_element = target().native_e4m3, .options = {.splits = 2}});
}

TEST(PagedDecodeErrors, NameWhatIsWrong) {
  const Device device = Device::open("sim:gfx950");
  const PagedDecodeArguments good =
      Problem({.lengths = {5, 5}, .key_heads = 2, .head_size = 16}).upload(device);
  const auto refusal = [&](const std::function<void(PagedDecodeArguments&)>& spoil) {
    PagedDecodeArguments arguments = good;
    spoil(arguments);
    return error_of([&] { paged_decode(device, arguments); });
  };
  const auto retype_cache = [](PagedDecodeArguments& a, Scalar type) {
    a.k.buffer = a.v.buffer = a.k.buffer.as(type);
  };
  EXPECT_THAT(refusal([](auto& a) { a.k.extents.pop_back(); }),
              HasSubstr("\"k_pages\" has 3 extents and 4 strides"));
  EXPECT_THAT(refusal([](auto& a) { a.v.extents[2] = 8; }),
              HasSubstr("axis \"page_size\" of \"v_pages\" must be 16, and it is 8"));
  EXPECT_THAT(refusal([&](auto& a) { retype_cache(a, f16); }),
              HasSubstr("\"k_pages\" must hold bf16, not f16"));
  EXPECT_THAT(refusal([&](auto& a) { retype_cache(a, e4m3fnuz); }),
              HasSubstr("gfx950 cannot compute with e4m3fnuz; its fp8 formats are e4m3 and e5m2"));
  EXPECT_THAT(refusal([](auto& a) { a.k.offset = 1; }), HasSubstr("multiples of 8 or 16 bytes"));
  EXPECT_THAT(refusal([](auto& a) { a.page_table.extents[0] = 1; }),
              HasSubstr("there are 2 queries for a \"page_table\" of 1 sequences"));
  EXPECT_THAT(refusal([](auto& a) { a.page_table.buffer = a.page_table.buffer.as(i64); }),
              HasSubstr("\"page_table\" must hold i32, not i64"));
  EXPECT_THAT(refusal([](auto& a) { a.page_table.extents[1] = 3; }),
              HasSubstr("\"page_table\", does not fit its buffer"));
  EXPECT_THAT(refusal([](auto& a) { a.o.buffer = a.v.buffer.slice(16, 512); }),
              HasSubstr("\"o\" overlaps \"v_pages\""));
  EXPECT_THAT(refusal([](auto& a) { a.lengths = {}; }),
              HasSubstr("\"kv_lengths\" must have 2 elements, [batch]; it has 0"));
  EXPECT_THAT(refusal([](auto& a) { a.lengths = a.lengths.slice(0, 1); }),
              HasSubstr("\"kv_lengths\" must have 2 elements, [batch]; it has 1"));
  EXPECT_THAT(refusal([](auto& a) { a.k.extents[2] = a.v.extents[2] = 0; }),
              HasSubstr("the page size must be at least 1"));
  EXPECT_THAT(refusal([&](auto& a) { a.workspace = device.allocate(u8, 4); }),
              HasSubstr("needs a workspace of"));
}

}  // namespace
}  // namespace wavesmith::test
