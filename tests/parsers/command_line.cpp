// What the command line reads: its words, .npy files and shapes files.
#include <algorithm>
#include <ranges>

#include <fmt/format.h>

#include "bench/shapes_file.hpp"
#include "commands.hpp"
#include "io/npy.hpp"
#include "parsers.hpp"

namespace wavesmith::test {
namespace {

using Texts = std::vector<std::string>;

Texts dictionaries() {
  return {
      "{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }",
      R"({"shape": (3L, 1, 1), "descr": ">i8", "fortran_order": True})",
      "{'descr': '<V2', 'fortran_order': False, 'shape': (4, 3), }",
      "{'descr': '|b1', 'fortran_order': False, 'shape': (24,), }",
      R"({'descr': [('a', '<M8[s]'), (('t', 'b'), [('c', '<U2')], (2,))], 'fortran_order': False, 'shape': ()})"};
}

// Each of those announces 24 bytes.
std::string npy_file(const std::string& dictionary, char version) {
  std::string length(version == 1 ? 2 : 4, '\0');
  length[0] = static_cast<char>(dictionary.size());
  return std::string("\x93NUMPY") + version + '\0' + length + dictionary + std::string(24, '\x41');
}

Texts npy_files() {
  Texts files;
  for (const std::string& dictionary : dictionaries())
    files.push_back(npy_file(dictionary, static_cast<char>(1 + files.size() % 3)));
  return files;
}

// `gemm` reads fewer dtypes than `run`, and must agree with it on those.
template <typename Read>
auto unless_refused(Read read) -> std::optional<decltype(read())> try {
  return read();
} catch (const Error&) {
  return std::nullopt;
}

void feed_dictionary(std::string_view text) {
  const auto header = unless_refused([&] { return cli::parse_npy_dictionary(text, "a.npy"); });
  const std::int64_t bytes = cli::npy_data_bytes(text, "a.npy");
  insist(bytes >= 0, "a size is negative");
  if (!header) return;
  insist(bytes == cli::element_count(header->extents) * byte_size(header->element), "two sizes differ");
  insist(header->strides().size() == header->extents.size(), "an axis has no stride");
}

void feed_npy(std::string_view content) {
  const std::string path = scratch_file("fed.npy", content);
  const auto array = unless_refused([&] {
    cli::InputFile file(path);
    return cli::read_npy_data(file, cli::read_npy_header(file));
  });
  if (array && !array->data.empty()) {
    const std::int64_t last = cli::element_count(array->header.extents) - 1;
    std::ignore = array->value(last);
    insist(std::ranges::equal(array->header.index_of(last), array->header.extents,
                              [](std::int64_t index, std::int64_t extent) { return index == extent - 1; }),
           "the last element has another index");
  }
  cli::InputFile file(path);
  const cli::RawNpyArray raw = cli::read_raw_npy(file);
  insist(raw.header.size() + raw.data.size() == content.size() && content.ends_with(raw.data),
         "bytes are lost");
}

Texts shapes_files() {
  return {"group,m,n,k\nlarge,4096,4096,4096\n,1,2,3\n",
          "\uFEFFA title\r\n\r\nK;\"N\";M;causal\r\n4096,0;\" 8 \";1.00;1\r\n",
          "m\tn\tDepth\tgroup\tkeys\n1\t2\t3\t\"a \"\"b\"\"\nc\"\t7"};
}

void feed_shapes_file(std::string_view content) {
  const auto rows = cli::read_sizes(scratch_file("fed.csv", content), {},
                                    {{"m", "n", "k"}, {"keys"}, {"causal"}, {{"depth", "k"}}});
  insist(!rows.empty(), "a file with no shapes is accepted");
  for (const cli::SizeRow& row : rows) {
    insist(row.line > 1 && !row.group.empty(), "a row has no line, or no group");
    for (const char* name : {"m", "n", "k"}) insist(row.sizes.at(name) > 0, "a size is not positive");
  }
}

std::optional<cli::Invocation> parse_words(std::string_view line) {
  Texts words = {"wavesmith"};
  for (const auto word : std::views::split(line, ' ')) words.emplace_back(word.begin(), word.end());
  std::vector<const char*> pointers(words.size());
  std::ranges::transform(words, pointers.begin(), &std::string::c_str);
  return cli::parse_arguments(static_cast<int>(pointers.size()), pointers.data());
}

void report(const cli::Report& result) {
  insist(!result.printed(false).empty() && result.printed(true).starts_with('{'), "there is no report");
}

Texts command_lines() {
  return {"gemm --shape 64x48X32 --tile 64x128 --splits 2 --config swapped=1 --seed 9 --schedule stream-k",
          "bench gemm --shapes a.csv --stages 2,3 --tile 64x64,128x256 --candidates 4",
          "attention --shape 1x2x30x64 --scale 1e-3 --tile-keys 32 --causal",
          "verify rope --shape 3x2x64 --interleaved=0 --scaling yarn --factor 4 --set dtype=f32 --check",
          "compile rms_norm --target gfx942 --columns 77 --weight=f32 --config threads_per_row=64"};
}

Texts layout_lines() {
  return {"--target sm_90a --shape 8x64 --swizzle 128 --format svg --show offset,bank",
          "--target gfx942 --instruction 32x32x8 --operand c",
          "--target gfx950 --shape 16x32 --instruction 16x16x32 --transposed --dtype e4m3 --operand b"};
}

void feed_layout(std::string_view line) {
  auto invocation = parse_words(fmt::format("layout {}", line));
  auto* request = invocation ? std::get_if<cli::LayoutRequest>(&invocation->request) : nullptr;
  if (request == nullptr) return;
  request->output_path.reset();
  report(cli::run(*request));
}

// The grid, the block, and then each --arg.
Texts run_lines() {
  return {"2 64,1,1 inout:a.npy i32:-7 i64:+9000000000 f32:1.5e3", "0 64x1 null i32:0 i64:1 f32:nan"};
}

void feed_run(std::string_view line) {
  // The arguments name files, which must be those of the scratch folder.
  if (line.find('/') != std::string_view::npos) throw Error("a path leaves the scratch folder.");
  Texts words;
  for (const auto word : std::views::split(line, ' ')) words.emplace_back(word.begin(), word.end());
  words.resize(std::max<std::size_t>(words.size(), 2));
  // A large grid is right, but slow. The block's text goes through the same parser.
  words[0].resize(std::min<std::size_t>(words[0].size(), 2));
  scratch_file("a.npy", npy_files().front());
  report(cli::run(cli::RunRequest{.device = {"emu:gfx950"},
                                  .path = scratch_file("sample.hsaco", sample_code_object()),
                                  .kernel = "sample",
                                  .grid = words[0],
                                  .block = words[1],
                                  .arguments = {words.begin() + 2, words.end()}}));
}

}  // namespace

std::vector<Parser> command_line_parsers() {
  return {{"npy", npy_files, feed_npy},
          {"npy_dictionary", dictionaries, feed_dictionary, 4000},
          {"shapes_file", shapes_files, feed_shapes_file},
          {"command_line", command_lines, parse_words, 200},
          {"layout", layout_lines, feed_layout, 200},
          {"run_arguments", run_lines, feed_run, 200}};
}

}  // namespace wavesmith::test
