// Runs libFuzzer on each parser in turn, or on those that are named. `make fuzz` builds it.
//
//     wavesmith_fuzzer FOLDER [PARSER...] [-libfuzzer_option=VALUE...]
//
// FOLDER keeps each parser's corpus from one run to the next, and gets the inputs that fail. To see one
// fail again, copy it into the corpus, and pass -runs=0 -close_fd_mask=0.
#include <algorithm>
#include <filesystem>
#include <fstream>

#include <fmt/core.h>
#include <sys/wait.h>
#include <unistd.h>

#include "parsers.hpp"

extern "C" int LLVMFuzzerRunDriver(int* count, char*** words, int (*feed)(const std::uint8_t*, std::size_t));

// LLVM's inline allocators poison memory that its uninstrumented archives never unpoison.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" const char* __asan_default_options() { return "allow_user_poisoning=0:detect_leaks=0"; }

namespace wavesmith::test {
namespace {

namespace fs = std::filesystem;

int fuzz(const Parser& parser, const fs::path& folder, const std::vector<std::string>& options) {
  const fs::path corpus = folder / parser.name;
  fs::create_directories(corpus);
  enter_scratch_folder();
  int number = 0;
  for (const std::string& sample : parser.samples()) {
    parser.feed(sample);
    std::ofstream(corpus / fmt::format("sample-{}", ++number), std::ios::binary) << sample;
  }

  std::vector<std::string> words = {"wavesmith_fuzzer", "-max_total_time=60",
                                    "-timeout=10",      "-verbosity=0",
                                    "-print_funcs=0",   "-print_final_stats=1",
                                    "-close_fd_mask=3", "-artifact_prefix=" + corpus.string() + "-"};
  words.insert(words.end(), options.begin(), options.end());
  words.push_back(corpus);
  std::vector<char*> pointers(words.size() + 1);
  std::ranges::transform(words, pointers.begin(), [](std::string& word) { return word.data(); });
  int count = static_cast<int>(words.size());
  char** first = pointers.data();
  static const Parser& fuzzed = parser;
  return LLVMFuzzerRunDriver(&count, &first, [](const std::uint8_t* data, std::size_t size) {
    accepts(fuzzed, {reinterpret_cast<const char*>(data), size});
    return 0;
  });
}

}  // namespace
}  // namespace wavesmith::test

int main(int count, char** words) {
  using namespace wavesmith::test;
  if (count < 2) {
    fmt::print(stderr, "usage: wavesmith_fuzzer FOLDER [PARSER...] [-libfuzzer_option=VALUE...]\n");
    return 2;
  }
  const std::filesystem::path folder = std::filesystem::absolute(words[1]);
  std::vector<std::string> names;
  std::vector<std::string> options;
  for (int i = 2; i < count; ++i) (words[i][0] == '-' ? options : names).emplace_back(words[i]);
  const std::vector<Parser> parsers = all_parsers();
  for (const std::string& name : names) {
    if (std::ranges::count(parsers, name, &Parser::name) > 0) continue;
    fmt::print(stderr, "no parser is named \"{}\".\n", name);
    return 2;
  }

  int failures = 0;
  for (const Parser& parser : parsers) {
    if (!names.empty() && std::ranges::count(names, parser.name) == 0) continue;
    fmt::print(stderr, "== {}\n", parser.name);
    // libFuzzer ends its process, and can run only once in it.
    const pid_t child = fork();
    if (child == 0) std::exit(fuzz(parser, folder, options));
    int status = -1;
    waitpid(child, &status, 0);
    if (status != 0) ++failures;
  }
  fmt::print(stderr, "== {} failed\n", failures);
  return failures == 0 ? 0 : 1;
}
