#include "parsers.hpp"

#include <algorithm>
#include <filesystem>
#include <stdexcept>

#include "codegen/scratch_folder.hpp"
#include "wavesmith/support/error.hpp"

namespace wavesmith::test {
namespace {

const codegen::ScratchFolder& working_folder() {
  static const codegen::ScratchFolder folder;
  return folder;
}

}  // namespace

void enter_scratch_folder() { std::filesystem::current_path(working_folder().path_of("")); }

std::vector<Parser> all_parsers() {
  std::vector<Parser> all = command_line_parsers();
  for (const auto more : {library_parsers, bundle_parsers})
    std::ranges::move(more(), std::back_inserter(all));
  return all;
}

bool accepts(const Parser& parser, std::string_view input) {
  // In an allocation of its exact size, where a sanitizer sees a read past its end.
  const std::vector<char> copy(input.begin(), input.end());
  try {
    parser.feed({copy.data(), copy.size()});
  } catch (const Error& error) {
    insist(*error.what() != '\0', "a refusal gives no reason");
    return false;
  }
  return true;
}

void insist(bool holds, const char* what) {
  if (!holds) throw std::logic_error(what);
}

std::string scratch_file(const std::string& name, std::string_view content) try {
  return working_folder().write(name, content);
} catch (const Error& error) {
  throw std::runtime_error(error.what());  // Or it would pass for a refusal.
}

}  // namespace wavesmith::test
