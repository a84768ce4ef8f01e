// A seeded stand-in for the fuzzer: each parser gets mutants of its samples.
#include <array>
#include <cstdlib>
#include <random>

#include <gtest/gtest.h>

#include "parsers.hpp"

namespace wavesmith::test {
namespace {

class Mutator {
 public:
  Mutator(std::vector<std::string> samples, std::uint64_t seed)
      : samples_(std::move(samples)), random_(seed) {}

  std::string next() {
    std::string text = sample();
    for (std::size_t changes = 1 + below(3); changes > 0; --changes) change(text);
    return text;
  }

 private:
  std::size_t below(std::size_t limit) { return random_() % limit; }
  const std::string& sample() { return samples_[below(samples_.size())]; }

  void change(std::string& text) {
    constexpr auto numbers = std::to_array<std::string_view>(
        {"0", "-1", "65536", "2147483647", "4294967296", "9223372036854775807", "18446744073709551616"});
    constexpr std::string_view digits = "0123456789";
    const std::size_t at = below(text.size() + 1);
    const std::size_t length = 1 + below(8);
    switch (below(8)) {
      case 0: text.erase(at, length); break;
      case 1: text.resize(at); break;
      case 2: text.insert(at, 1, static_cast<char>(random_())); break;
      case 3: {
        const std::string& other = sample();
        text.insert(at, other, below(other.size()), length);
        break;
      }
      case 4: {
        const std::size_t first = std::min(text.find_first_of(digits, at), text.size());
        text.replace(first, text.find_first_not_of(digits, first) - first, numbers.at(below(numbers.size())));
        break;
      }
      // These two keep a binary file's offsets.
      case 5:
        text.replace(at, length, std::min(length, text.size() - at), below(2) == 0 ? '\0' : '\xFF');
        break;
      default:
        if (at < text.size()) text[at] = static_cast<char>(text[at] ^ (1 << below(8)));
    }
  }

  std::vector<std::string> samples_;
  std::mt19937_64 random_;
};

TEST(Parsers, AcceptTheirSamples) {
  enter_scratch_folder();
  for (const Parser& parser : all_parsers()) {
    for (const std::string& sample : parser.samples()) {
      try {
        parser.feed(sample);
      } catch (const std::exception& error) {
        ADD_FAILURE() << parser.name << " refuses " << testing::PrintToString(sample) << ": " << error.what();
      }
    }
  }
}

TEST(Parsers, AcceptOrRefuseEachMutant) {
  enter_scratch_folder();
  for (const Parser& parser : all_parsers()) {
    const int rounds = parser.quick_rounds * (std::getenv("WAVESMITH_TEST_LONG") != nullptr ? 30 : 1);
    Mutator mutator(parser.samples(), rounds);
    int accepted = 0;
    for (int round = 0; round < rounds; ++round) {
      const std::string mutant = mutator.next();
      try {
        accepted += accepts(parser, mutant) ? 1 : 0;
      } catch (const std::exception& error) {
        ADD_FAILURE() << parser.name << ": " << error.what() << ", on " << testing::PrintToString(mutant);
        break;
      }
    }
    // Or the mutants are too wild, or too tame, to show anything.
    EXPECT_GT(accepted, 0) << parser.name;
    EXPECT_LT(accepted, rounds) << parser.name;
  }
}

}  // namespace
}  // namespace wavesmith::test
