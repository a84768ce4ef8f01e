// Compiled code leaves `Builder::expect` out, yet the checker must report it on the emulator as it does on
// the simulator.
#include "common/devices.hpp"

namespace wavesmith::test {
namespace {

using testing::HasSubstr;

class EmulatedExpectations : public OnDevice {
 protected:
  using Work = std::function<void(const Device&)>;

  [[nodiscard]] Device checked(std::string_view kind) const {
    return Device::open(std::string(kind).append(target().name), {.sim = {.check = true}});
  }

  void expect_reported(const Work& work, const std::string& file, const std::string& message) const {
    const auto finding_on = [&](const Device& on) {
      error_of([&] { work(on); }, Error::Kind::fault);
      const std::vector<Finding> findings = on.report().findings;
      EXPECT_THAT(findings, testing::ElementsAre(testing::Field(&Finding::kind, Finding::Kind::stopped)));
      return findings.empty() ? "" : findings.front().to_string();
    };
    const std::string emulated = finding_on(checked("emu:"));
    EXPECT_THAT(emulated, testing::AllOf(testing::StartsWith(file + ":"), HasSubstr(message)));
    EXPECT_EQ(emulated, finding_on(checked("sim:")));
  }

  static Tensor zeros(const Device& on, const std::vector<std::int64_t>& extents) {
    std::int64_t count = 1;
    for (const std::int64_t extent : extents) count *= extent;
    return Tensor::dense(on.upload(bf16, std::vector<double>(count)), extents);
  }

  static AttentionArguments eight_rows(const Device& on) {
    const auto rows = [&] { return zeros(on, {1, 1, 8, 16}); };
    return {.q = rows(), .k = rows(), .v = rows(), .o = rows()};
  }

  // Adds 1 to each of 64 counts, which must be below 3, and then runs `ending`.
  [[nodiscard]] Kernel counting(const std::function<void(const Builder&)>& ending = nullptr) const {
    const Builder b("counting", target(), {.threads = 64});
    const Value place = b.param("counts", pointer_to(i32)) + b.thread_id();
    const Value count = b.load(place);
    b.store(place, count + 1);
    b.expect(count < 3, "count {} is {}.", {b.thread_id(), count});
    if (ending) ending(b);
    return b.finish();
  }
};
WAVESMITH_TEST_ON(EmulatedExpectations, "emu:gfx942", "emu:gfx950");

TEST_P(EmulatedExpectations, ReportBadPagesAndLengths) {
  const auto decoding = [](int page, int length) {
    return [=](const Device& on) {
      paged_decode(on, {.q = zeros(on, {1, 1, 16}),
                        .k = zeros(on, {2, 1, 16, 16}),
                        .v = zeros(on, {2, 1, 16, 16}),
                        .o = zeros(on, {1, 1, 16}),
                        .page_table = Tensor::dense(on.upload<int>({0, page}), {1, 2}),
                        .lengths = on.upload<int>({length})});
    };
  };
  expect_reported(decoding(2, 20), "inputs.cpp", "entry 1 of sequence 0's page table is 2");
  expect_reported(decoding(1, 33), "own_schedule.cpp", "sequence 0 has a KV length of 33");
  EXPECT_NO_THROW(decoding(1, 32)(checked("emu:")));
}

TEST_P(EmulatedExpectations, ReportBadPackedStarts) {
  const auto packed = [](int query_start, int key_end) {
    return [=](const Device& on) {
      AttentionArguments arguments = eight_rows(on);
      arguments.query_starts = on.upload<int>({0, query_start, 6});
      arguments.key_starts = on.upload<int>({0, 4, key_end});
      attention(on, arguments, {.tile_queries = 64, .tile_keys = 32});
    };
  };
  expect_reported(packed(7, 8), "starts.cpp", "query_starts gives sequence 1 the rows from 7 up to 6");
  expect_reported(packed(3, 9), "starts.cpp", "key_starts gives sequence 1 the rows from 4 up to 9");
}

TEST_P(EmulatedExpectations, ReportKeysThatFall) {
  const ScoreRule falling = {.keys = [](const QueryPlace& at) { return KeyRange{.end = 8 - at.query}; }};
  expect_reported(
      [&](const Device& on) {
        attention(on, eight_rows(on), {.rules = {falling}, .tile_queries = 64, .tile_keys = 32});
      },
      "scores.cpp", "a bound decreases from one query to the next");
}

TEST_P(EmulatedExpectations, ReportBadGroupSizes) {
  const auto grouped = [](int size) {
    return [=](const Device& on) {
      gemm(on, {.a = zeros(on, {8, 64}),
                .b = zeros(on, {2, 64, 64}).transposed(),
                .c = zeros(on, {8, 64}),
                .group_sizes = on.upload<int>({5, size})});
    };
  };
  expect_reported(grouped(4), "problem.cpp", "group 1 has 4 rows from row 5, and A has 8 in all");
  expect_reported(grouped(-1), "problem.cpp", "group 1 has -1 rows");
}

TEST_P(EmulatedExpectations, LeaveNoTraceWhereTheyHold) {
  const Device on = checked("emu:");
  const Program program =
      on.load(counting([](const Builder& b) { b.when(b.thread_id() == 0, [&] { b.printf("once\n"); }); }));
  std::vector<int> counts(64);
  const Buffer wrapped = on.wrap(counts.data(), i32, 64);
  testing::internal::CaptureStdout();
  for (int launch = 0; launch < 3; ++launch) program.launch({}, wrapped);
  on.synchronize();
  EXPECT_EQ(testing::internal::GetCapturedStdout(), "once\nonce\nonce\n");
  EXPECT_THAT(counts, testing::Each(3));
  EXPECT_THAT(error_of([&] { program.launch({}, wrapped); }, Error::Kind::fault), HasSubstr("count 0 is 3."));
}

TEST_P(EmulatedExpectations, LeaveTheMachineCodeToBeChecked) {
  // The assembly and its meaning differ, so only the machine code has this fault.
  const Kernel kernel = counting([](const Builder& b) {
    inline_assembly(
        b, {.text = "s_sendmsg sendmsg(MSG_INTERRUPT)", .meaning = [] { return std::vector<Value>(); }});
  });
  const Device on = checked("emu:");
  EXPECT_THAT(
      error_of([&] { on.load(kernel).launch({}, on.upload(std::vector<int>(64))); }, Error::Kind::fault),
      HasSubstr("the emulator does not know"));
}

TEST_P(EmulatedExpectations, AreIgnoredWithoutTheChecker) {
  const Buffer counts = device().upload(std::vector<int>(64, 3));
  device().load(counting()).launch({}, counts);
  EXPECT_THAT(counts.download<int>(), testing::Each(4));
}

}  // namespace
}  // namespace wavesmith::test
