// Every parser of ours behind one signature, for the fuzzer and for the seeded test alike.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace wavesmith::test {

struct Parser {
  std::string name;
  // Inputs that it accepts.
  std::function<std::vector<std::string>()> samples;
  // Reads the input, and uses the result as the product would. It may throw an Error, and nothing else.
  std::function<void(std::string_view input)> feed;
  int quick_rounds = 1000;  // How many mutants a quick test has time for.
};

std::vector<Parser> command_line_parsers();
std::vector<Parser> library_parsers();
std::vector<Parser> bundle_parsers();
std::vector<Parser> all_parsers();

// Comes before any use of a parser, as they write files in the working directory. The folder ends with the
// process.
void enter_scratch_folder();

// False if the parser refused it.
bool accepts(const Parser& parser, std::string_view input);

// For what must hold of a parser's result. It throws something other than an Error.
void insist(bool holds, const char* what);

// Writes a file in the scratch folder, and gives its path.
std::string scratch_file(const std::string& name, std::string_view content);

// For gfx950. Its kernel "sample" takes a pointer, an i32, an i64 and an f32.
const std::string& sample_code_object();

}  // namespace wavesmith::test
