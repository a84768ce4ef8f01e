// A compilation in a host that is short of memory, that forks, or whose ptxas is of no use.
#include <atomic>
#include <ctime>
#include <deque>
#include <fstream>
#include <thread>

#include <fmt/core.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "builder/refusal.hpp"
#include "codegen/samples.hpp"
#include "common/scratch_folder.hpp"

namespace wavesmith::test {
namespace {

// Each of `count` variables is updated in a branch of its own, and all are live at once.
Kernel many_variables(const Target& target, int count, Scalar type = f32) {
  const Builder b("many", target, {.threads = 256});
  const Value x = b.param("x", pointer_to(type)) + b.thread_id();
  const Value flag = b.thread_id() < b.param("limit", i32);
  std::deque<Var> variables;
  for (int i = 0; i < count; ++i) variables.push_back(b.var(b.load(x + 256 * i)));
  for (Var& variable : variables) b.when(flag, [&] { variable += 1; });
  Value sum = b.constant(type, 0);
  for (const Var& variable : variables) sum = sum + variable;
  b.store(x, sum);
  return b.finish();
}

double seconds_to_compile(const Kernel& kernel) {
  const std::clock_t start = std::clock();
  compile(kernel);
  return static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
}

// The child's wait status: 0 if `work` gives true within a minute.
int status_in_child(const std::function<bool()>& work) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    _exit([&]() noexcept { return work() ? 0 : 1; }());
  }
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

void leave_address_space(rlim_t bytes) {
  rlim_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages;
  rlimit limit{};
  getrlimit(RLIMIT_AS, &limit);
  limit.rlim_cur = bytes == RLIM_INFINITY ? limit.rlim_max : pages * getpagesize() + bytes;
  setrlimit(RLIMIT_AS, &limit);
}

TEST(Survival, RunningOutOfMemoryIsAnErrorAndTheNextCompilationWorks) {
#if defined(__SANITIZE_ADDRESS__)
  GTEST_SKIP() << "AddressSanitizer ends the process when it cannot map memory";
#endif
  for (const char* name : {"gfx950", "sm_90a"}) {
    const Kernel kernel = many_variables(Target::named(name), 150);
    for (const rlim_t megabytes : {1, 8, 15, 19, 24, 96}) {
      const auto survives = [&] {
        const EmptySearchPath without_ptxas;
        leave_address_space(megabytes << 20);
        bool as_expected = megabytes > 1;
        try {
          compile(kernel);
        } catch (const Error& error) {
          as_expected = megabytes < 96 && std::string_view(error.what()).starts_with("out of memory");
        }
        leave_address_space(RLIM_INFINITY);
        return as_expected && !compile(rotation(kernel.target())).assembly.empty();
      };
      EXPECT_EQ(status_in_child(survives), 0) << name << " with " << megabytes << " MiB";
    }
  }
}

TEST(Survival, AChildCanCompileThoughAnotherThreadWasCompilingAtTheFork) {
  const auto compiles = [](int round) {
    const Kernel kernel = rotation(Target::all()[round % 3], false, fmt::format("k{}", round));
    static const CompileCache cache({.folder = ""});
    return !cache.compile(kernel).assembly.empty();
  };
  ASSERT_TRUE(compiles(0));
  std::atomic<bool> done = false;
  std::thread other([&] {
    for (int round = 1000; !done; ++round) compiles(round);
  });
  for (int round = 1; round < 25; ++round) EXPECT_EQ(status_in_child([&] { return compiles(round); }), 0);
  done = true;
  other.join();
}

TEST(Survival, CompileTimeHasNoCliffWhereValuesOutnumberRegisters) {
  const auto seconds = [](int count) {
    return seconds_to_compile(many_variables(Target::named("gfx950"), count));
  };
  EXPECT_LT(seconds(400), 15 * seconds(200));
}

TEST(Survival, CompileTimeHasNoCliffInLongSumsOfIntegers) {
  const auto seconds = [](int count) {
    const Builder b("sum", Target::named("gfx942"));
    const Value x = b.param("x", pointer_to(i32)) + b.thread_id();
    Value sum = b.load(x);
    for (int i = 1; i < count; ++i) sum = sum + (b.thread_id() * i >> 3);
    b.store(x, sum);
    return seconds_to_compile(b.finish());
  };
  EXPECT_LT(seconds(800), 15 * seconds(200));
}

TEST(Survival, ThousandsOfLiveValuesAreRefused) {
  for (const Target& target : swept_targets()) {
    const Builder b("hoard", target);
    const Value x = b.param("x", pointer_to(f32)) + b.thread_id();
    std::vector<Value> held(2100);
    for (int i = 0; i < std::ssize(held); ++i) held[i] = b.load(x + 256 * i);
    b.barrier();
    for (int i = 0; i < std::ssize(held); ++i) b.store(x + 256 * i, held[i] * 3);
    EXPECT_INVALID(compile(b.finish()), "alive at once", "2048", "array in memory");
  }
}

TEST(Survival, LongSumsOfSpilledValuesAreRight) {
  const Device device = Device::open("emu:gfx950");
  constexpr int count = 600;
  std::vector<double> x(std::size_t{256} * count);
  for (std::size_t i = 0; i < x.size(); ++i) x[i] = static_cast<int>(i / 256);
  const Buffer buffer = device.upload(i32, x);
  device.load(many_variables(device.target(), count, i32)).launch({.blocks = 1}, buffer, 100);
  const std::vector<double> sums = buffer.values();
  for (int t = 0; t < 256; ++t) ASSERT_EQ(sums[t], count * (count - 1) / 2 + (t < 100 ? count : 0)) << t;
}

// The only ptxas on the PATH, while it lives.
class PtxasScript {
 public:
  explicit PtxasScript(const std::string& commands) {
    std::ofstream(folder_ / "ptxas") << "#!/bin/sh\n" << commands << "\n";
    std::filesystem::permissions(folder_ / "ptxas", std::filesystem::perms::owner_all);
    setenv("PATH", (folder_ / "").c_str(), 1);
  }

 private:
  EmptySearchPath restored_later_;
  ScratchFolder folder_;
};

constexpr const char* too_old =
    "echo \"ptxas fatal   : Value 'sm_90a' is not defined for option 'gpu-name'\"; exit 255";

TEST(UselessPtxas, IsPassedOverWithAWarning) {
  for (const char* commands :
       {too_old,
        "echo \"ptxas $3, line 5; fatal   : Unsupported .version 8.0; current version is '7.8'\"; exit 255",
        "echo 'ptxas: error while loading shared libraries'; exit 127", "kill -SEGV $$"}) {
    const PtxasScript ptxas(commands);
    const CompiledKernel compiled = compile(rotation(Target::named("sm_90a")));
    EXPECT_THAT(compiled.assembly, testing::HasSubstr(".entry rotation("));
    EXPECT_THAT(compiled.binary, testing::IsEmpty());
    EXPECT_THAT(compiled.warnings, testing::ElementsAre(testing::HasSubstr("CUDA 12.0")));
  }
}

class UselessPtxasOnGpu : public OnDevice {};
WAVESMITH_TEST_ON(UselessPtxasOnGpu, "cuda");

TEST_P(UselessPtxasOnGpu, LeavesTheWorkToTheDriver) {
  // The second makes a cubin that the driver cannot load, as a much newer ptxas does.
  for (const char* commands :
       {too_old, "printf '\\177ELF%04096d' 0 > \"$5\"; echo 'ptxas info : Used 8 registers'"}) {
    const PtxasScript ptxas(commands);
    const Builder b("seven", target(), {.threads = 32});
    b.store(b.param("out", pointer_to(i32)) + b.thread_id(), 7);
    const Buffer out = device().allocate(i32, 32);
    device().load(b.finish()).launch({.blocks = 1}, out);
    EXPECT_THAT(out.values(), testing::Each(7));
  }
}

}  // namespace
}  // namespace wavesmith::test
