#pragma once

#include <sstream>
#include <string>
#include <vector>

namespace wavesmith::test {

struct AssemblyLine {
  std::string mnemonic;  // Or a label, with its colon.
  std::vector<std::string> operands;
  std::string text;

  [[nodiscard]] bool is(std::string_view prefix) const { return mnemonic.starts_with(prefix); }
  [[nodiscard]] bool has(std::string_view part) const { return text.find(part) != std::string::npos; }
  [[nodiscard]] int wait_states() const {
    if (mnemonic.ends_with(':')) return 0;
    return is("s_nop") ? std::stoi(operands.at(0)) + 1 : 1;
  }
};

// The instructions and labels of AMD assembly. Modifiers count as operands.
inline std::vector<AssemblyLine> assembly_lines(const std::string& assembly) {
  std::vector<AssemblyLine> lines;
  std::istringstream input(assembly.substr(0, assembly.find(".Lfunc_end")));
  for (std::string text; std::getline(input, text);) {
    AssemblyLine line{.text = text.substr(0, text.find(';'))};
    std::istringstream words(line.text);
    if (!(words >> line.mnemonic) || (line.is(".") && !line.mnemonic.ends_with(':'))) continue;
    for (std::string word; words >> word;) {
      if (word.ends_with(',')) word.pop_back();
      line.operands.push_back(word);
    }
    lines.push_back(line);
  }
  return lines;
}

}  // namespace wavesmith::test
