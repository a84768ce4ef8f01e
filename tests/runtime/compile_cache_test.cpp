#include "wavesmith/runtime/compile_cache.hpp"

#include <filesystem>
#include <fstream>
#include <thread>

#include <sys/stat.h>

#include "builder/refusal.hpp"
#include "codegen/samples.hpp"

namespace wavesmith::test {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;
using testing::SizeIs;

using Change = std::function<Value(const Builder&, Value)>;

// Replaces an f32 with what `change` makes of it.
Kernel changing(const Change& change, std::string_view target = "gfx950", KernelOptions options = {}) {
  const Builder b("k", Target::named(target), options);
  const Value x = b.param("x", pointer_to(f32));
  b.store(x, change(b, b.load(x)));
  return b.finish();
}

Kernel times(float factor, std::string_view target = "gfx950", KernelOptions options = {}) {
  return changing([&](const Builder&, Value x) { return x * factor; }, target, options);
}

std::string source_of(const CompiledKernel& compiled) {
  return compiled.times.size() == 1 ? compiled.times[0].stage : "compiler";
}

class Cache : public testing::Test {
 public:
  Cache() {
    std::string pattern = testing::TempDir() + "wavesmith-cache-XXXXXX";
    folder = mkdtemp(pattern.data());
  }
  ~Cache() override { fs::remove_all(folder); }

  // As a new process would.
  [[nodiscard]] CompiledKernel compile_afresh(const Kernel& kernel,
                                              const CompileOptions& options = {}) const {
    return CompileCache({.folder = folder}).compile(kernel, options);
  }

  [[nodiscard]] std::vector<fs::path> entries() const {
    std::vector<fs::path> paths(fs::directory_iterator(folder / "kernels"), {});
    std::ranges::sort(paths);
    return paths;
  }

  fs::path folder;
};

TEST_F(Cache, AHitGivesAllThatTheCompilerGave) {
  for (const Target& target : swept_targets()) {
    const Kernel kernel = rotation(target);
    const CompiledKernel wanted = compile(kernel, {.keep_llvm_ir = true});
    const CompileCache first({.folder = folder});
    const CompileCache second({.folder = folder});
    for (const auto& [cache, source] : {std::pair(first, "compiler"),
                                        {first, "memory cache"},
                                        {second, "disk cache"},
                                        {second, "memory cache"}}) {
      const CompiledKernel found = cache.compile(kernel, {.keep_llvm_ir = true});
      EXPECT_EQ(source_of(found), source);
      EXPECT_EQ(std::tie(found.llvm_ir, found.assembly, found.binary, found.warnings),
                std::tie(wanted.llvm_ir, wanted.assembly, wanted.binary, wanted.warnings));
      EXPECT_EQ(found.log.empty(), wanted.log.empty());
      EXPECT_EQ(found.resources.value_or(Resources()).registers,
                wanted.resources.value_or(Resources()).registers);
    }
  }
}

TEST_F(Cache, KernelsOfOneNameAreToldApart) {
  const auto nan = [](std::uint32_t bits) {
    return changing([&](const Builder& b, Value) { return bitcast(b.constant(u32, bits), f32); });
  };
  const auto through = [](Scalar type) {
    return changing([&](const Builder&, Value x) { return cast(cast(x, type), f32); });
  };
  for (const Kernel& kernel :
       {times(2), times(3), times(0.0F), times(-0.0F), times(3, "gfx942"),
        times(3, "gfx950", {.threads = 64}), nan(0x7FC00001), nan(0x7FC00002), through(i32), through(u32)}) {
    EXPECT_EQ(source_of(compile_afresh(kernel)), "compiler") << kernel.to_string();
    EXPECT_EQ(compile_afresh(kernel).binary, compile(kernel).binary);
  }
  EXPECT_EQ(source_of(compile_afresh(times(2), {.keep_llvm_ir = true})), "compiler");
}

TEST_F(Cache, KeysDoNotDependOnWhatWasBuiltBefore) {
  for (const float factor : {2.0F, 3.0F}) std::ignore = compile_afresh(times(factor));
  const std::vector<fs::path> forwards = entries();
  fs::remove_all(folder);
  for (const float factor : {3.0F, 2.0F}) std::ignore = compile_afresh(times(factor));
  EXPECT_THAT(forwards, SizeIs(2));
  EXPECT_EQ(entries(), forwards);
}

TEST_F(Cache, AKernelOnOtherLinesHitsAndKeepsItsOwnLines) {
  std::ignore = compile_afresh(changing([](const Builder&, Value x) {
    const Value left = x * 2;
    const Value right = x * 3;
    return left - right;
  }));
  const Kernel moved = changing([](const Builder&, Value x) {
    const Value right = x * 3;
    const Value left = x * 2;
    return left - right;
  });
  const CompiledKernel found = compile_afresh(moved);
  EXPECT_EQ(source_of(found), "disk cache");
  EXPECT_EQ(found.kernel.to_string(), moved.to_string());
  EXPECT_EQ(found.assembly, compile(moved).assembly);
}

TEST_F(Cache, InlineAssemblyIsMarkedWithItsOwnLine) {
  for (const int line : {10, 20}) {
    const Kernel kernel = changing([&](const Builder& b, Value x) {
      inline_assembly(b, {.text = "s_nop 0"}, {"user.cpp", line});
      return x;
    });
    EXPECT_THAT(compile_afresh(kernel).assembly, HasSubstr("user.cpp:" + std::to_string(line)));
  }
}

TEST_F(Cache, ALineTableMakesEveryLinePartOfTheKey) {
  const auto at = [](SourceLocation where) {
    return changing([&](const Builder&, Value x) { return Operand(x, where) * 3; });
  };
  EXPECT_THAT(compile_afresh(at({"user.cpp", 10})).assembly, testing::Not(HasSubstr("user.cpp")));
  for (const SourceLocation where :
       {SourceLocation{"user.cpp", 10}, {"user.cpp", 20}, {"other/user.cpp", 20}}) {
    EXPECT_EQ(source_of(compile_afresh(at(where), {.line_table = true})), "compiler");
    EXPECT_EQ(source_of(compile_afresh(at(where), {.line_table = true})), "disk cache");
  }
}

TEST_F(Cache, ADegradedKernelIsStillRefusedAfterItWasAllowed) {
  if (!has_ptxas()) GTEST_SKIP() << "no ptxas on the PATH";
  std::ignore = compile_afresh(serialised_wgmma(), {.allow_degraded = true});
  EXPECT_THAT(compile_afresh(serialised_wgmma(), {.allow_degraded = true}).warnings,
              testing::Contains(HasSubstr("serialized")));
  EXPECT_INVALID(compile_afresh(serialised_wgmma()), "allow_degraded");
}

TEST_F(Cache, AnotherPtxasMissesAndAHitStartsNone) {
  const EmptySearchPath restored_later;
  const Kernel kernel = times(2, "sm_90a");
  EXPECT_TRUE(compile_afresh(kernel).binary.empty());
  setenv("PATH", folder.c_str(), 1);
  for (const std::string cubin : {"old", "newer"}) {
    std::ofstream(folder / "ptxas") << "#!/bin/sh\nprintf x >> \"$0.runs\"\nprintf " << cubin
                                    << " > \"$5\"\necho 'ptxas info : Used 8 registers'\n";
    fs::permissions(folder / "ptxas", fs::perms::owner_all);
    for (int pass = 0; pass < 2; ++pass) EXPECT_THAT(compile_afresh(kernel).binary, SizeIs(cubin.size()));
  }
  EXPECT_EQ(fs::file_size(folder / "ptxas.runs"), 2);
}

TEST_F(Cache, ADamagedEntryIsCompiledAgainAndMended) {
  std::ignore = compile_afresh(times(2));
  const fs::path other = folder / "other";
  fs::rename(entries().at(0), other);
  const Kernel kernel = times(3);
  const std::vector<std::byte> wanted = compile_afresh(kernel).binary;
  const fs::path entry = entries().at(0);
  const std::uintmax_t size = fs::file_size(entry);

  std::vector<std::function<void()>> damages = {
      [&] { fs::copy_file(other, entry, fs::copy_options::overwrite_existing); },
      [&] { fs::remove(entry), mkfifo(entry.c_str(), 0600); }};
  for (const std::uintmax_t length : {size * 0, size / 2, size - 1, size + 1, size << 20})
    damages.emplace_back([&, length] { fs::resize_file(entry, length); });
  for (const std::uintmax_t place : {size * 0, size / 2, size - 20, size - 1}) {
    damages.emplace_back([&, place] {
      std::fstream file(entry);
      const int byte = file.seekg(place).get();
      file.seekp(place).put(static_cast<char>(byte ^ 1));
    });
  }
  for (const auto& damage : damages) {
    damage();
    for (const char* source : {"compiler", "disk cache"}) {
      const CompiledKernel found = compile_afresh(kernel);
      EXPECT_EQ(source_of(found), source) << "damage " << &damage - damages.data();
      EXPECT_EQ(found.binary, wanted);
    }
  }
}

TEST_F(Cache, WithNoUsableFolderItStillWorksInMemory) {
  std::ofstream(folder / "file") << "not a folder";
  for (const std::string& unusable : {(folder / "file").string(), std::string()}) {
    const CompileCache cache({.folder = unusable});
    EXPECT_EQ(source_of(cache.compile(times(2))), "compiler");
    EXPECT_EQ(source_of(cache.compile(times(2))), "memory cache");
  }
  EXPECT_INVALID(CompileCache({.disk_bytes = -1}), "-1 bytes");
}

TEST_F(Cache, TheLimitsDropWhatWasUsedLongestAgo) {
  std::ignore = compile_afresh(times(3));
  const auto room_for_three = static_cast<std::int64_t>(fs::file_size(entries().at(0)) * 7 / 2);
  std::ofstream(folder / "kernels/notes.txt") << "somebody else's";
  for (const CacheOptions& options : {CacheOptions{folder, room_for_three, 0}, {"", 0, room_for_three}}) {
    const CompileCache cache(options);
    const auto hits = [&](float factor) {
      std::this_thread::sleep_for(std::chrono::milliseconds(15));  // Files' times are coarse.
      return source_of(cache.compile(times(factor))) != "compiler";
    };
    hits(3);
    for (const float factor : {5.0F, 6.0F, 7.0F, 9.0F}) {
      EXPECT_FALSE(hits(factor));
      EXPECT_TRUE(hits(3));
    }
    EXPECT_TRUE(hits(7));
    EXPECT_FALSE(hits(5));
  }
  EXPECT_THAT(entries(), SizeIs(4));
  EXPECT_TRUE(fs::exists(folder / "kernels/notes.txt"));
}

TEST_F(Cache, ThreadsShareIt) {
  const CompileCache cache({.folder = folder});
  const std::array wanted = {compile(times(2)).binary, compile(times(3)).binary};
  std::vector<std::jthread> threads;
  for (int thread = 0; thread < 8; ++thread) {
    threads.emplace_back([&, thread] {
      for (int i = thread; i < thread + 20; ++i)
        EXPECT_EQ(cache.compile(times(2 + i % 2)).binary, wanted[i % 2]);
    });
  }
  threads.clear();
  EXPECT_THAT(entries(), SizeIs(2));
}

}  // namespace
}  // namespace wavesmith::test
