// Reads {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }.
#include <algorithm>
#include <array>
#include <set>

#include "io/npy.hpp"
#include "messages.hpp"
#include "shape.hpp"

namespace wavesmith::cli {
namespace {

class DictionaryParser {
 public:
  DictionaryParser(std::string_view text, std::string_view path) : rest_(text), path_(path) {}

  NpyHeader parse() {
    std::set<std::string_view> keys;
    expect("{");
    items_until("}", [&] {
      const std::string_view key = quoted();
      if (!keys.insert(key).second) damaged("each key once");
      expect(":");
      entry(key);
    });
    if (keys.size() != 3) damaged("the keys descr, fortran_order and shape");
    skip_space();
    if (!rest_.empty()) damaged("nothing after the dictionary");
    return header_;
  }

  std::int64_t parse_data_bytes() {
    item_bytes_ = 0;
    std::vector<std::int64_t> factors = parse().extents;
    factors.push_back(*item_bytes_);
    return element_count(factors);
  }

 private:
  [[noreturn]] void damaged(std::string_view wanted) const {
    refuse("\"{}\" has a damaged .npy header: expected {}.", path_, wanted);
  }

  [[noreturn]] void unsupported(std::string_view dtype) const {
    refuse(
        "\"{}\" has an unsupported dtype: {}.\n  The dtypes are float16, float32, float64, bfloat16, fp8, "
        "the integers and bool. Convert the array with astype.",
        path_, dtype);
  }

  void skip_space() { rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size())); }

  bool accept(std::string_view token) {
    skip_space();
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) damaged(token);
  }

  template <typename ReadItem>
  void items_until(std::string_view closer, ReadItem read_item) {
    while (!accept(closer)) {
      read_item();
      if (!accept(",")) return expect(closer);
    }
  }

  std::string_view take(std::size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  std::string_view quoted() {
    const std::string_view quote = accept("\"") ? "\"" : "'";
    if (quote == "'" && !accept(quote)) damaged("a string");
    const std::string_view text = take(rest_.find(quote));
    expect(quote);
    return text;
  }

  void entry(std::string_view key) {
    if (key == "descr" && item_bytes_) {
      item_bytes_ = read_item_bytes(0);
    } else if (key == "descr") {
      if (accept("[")) unsupported("structured");
      read_dtype(quoted());
    } else if (key == "fortran_order") {
      header_.fortran_order = accept("True");
      if (!header_.fortran_order && !accept("False")) damaged("True or False");
    } else if (key == "shape") {
      header_.extents = read_shape();
    } else {
      damaged("only the keys descr, fortran_order and shape");
    }
  }

  std::vector<std::int64_t> read_shape() {
    std::vector<std::int64_t> extents;
    expect("(");
    items_until(")", [&] {
      const auto extent = parse_count(take(rest_.find_first_not_of("0123456789")));
      if (!extent) damaged("a shape of whole numbers from 0 to 2^63 - 1");
      accept("L");  // Python 2 wrote this after long integers.
      extents.push_back(*extent);
    });
    return extents;
  }

  // A dtype is a code such as '<f4', or a list of fields such as ('name', dtype) or ('name', dtype, (2, 3)).
  std::int64_t read_item_bytes(int depth) {
    constexpr int deepest = 32;
    if (depth > deepest) damaged("fields within at most 32 others");
    if (!accept("[")) return bytes_of_code(quoted());
    std::int64_t total = 0;
    items_until("]", [&] {
      expect("(");
      accept("(") ? items_until(")", [&] { quoted(); }) : void(quoted());  // A name may come with a title.
      expect(",");
      const std::int64_t bytes = read_item_bytes(depth + 1);
      std::vector<std::int64_t> factors = accept(",") ? read_shape() : std::vector<std::int64_t>();
      factors.push_back(bytes);
      total = element_count(std::array{total + element_count(factors)});
      expect(")");
    });
    return total;
  }

  [[nodiscard]] std::int64_t bytes_of_code(std::string_view descr) const {
    std::string_view code = descr.substr(descr.find_first_of("<>|=") == 0 ? 1 : 0);
    code = code.substr(0, code.find('['));  // A time's unit.
    const auto size = code.empty() || code[0] == 'O' ? std::nullopt : parse_count(code.substr(1));
    if (!size) refuse("\"{}\" has the dtype '{}', whose items are not plain bytes.", path_, descr);
    return element_count(std::array<std::int64_t, 2>{*size, code[0] == 'U' ? 4 : 1});
  }

  void read_dtype(std::string_view descr) {
    const std::string_view code = descr.substr(descr.find_first_of("<>|=") == 0 ? 1 : 0);
    header_.big_endian = descr.starts_with('>');
    for (const Scalar scalar : {i1, i8, i16, i32, i64, u8, u16, u32, u64, e5m2, f16, f32, f64}) {
      const char letter = is_float(scalar) ? 'f' : name_of(scalar).front();
      if (code != fmt::format("{}{}", scalar == i1 ? 'b' : letter, byte_size(scalar))) continue;
      header_.element = scalar;
      return;
    }
    // ml_dtypes' other types are saved as raw bytes, but unlike NumPy's own with a byte order. Only bfloat16
    // has two of them.
    if (code == "V2" && descr.find_first_of("<>") == 0) {
      header_.element = bf16;
      return;
    }
    if (code == "V1" || code == "V2") {
      header_.element = code == "V1" ? u8 : u16;
      header_.raw_dtype = descr;
      return;
    }
    static constexpr auto kinds = std::to_array<std::pair<char, std::string_view>>({{'c', "complex"},
                                                                                    {'O', "object"},
                                                                                    {'U', "text"},
                                                                                    {'S', "bytes"},
                                                                                    {'M', "datetime"},
                                                                                    {'m', "timedelta"},
                                                                                    {'f', "an unusual float"},
                                                                                    {'V', "raw bytes"}});
    for (const auto& [letter, kind] : kinds) {
      if (code.starts_with(letter)) unsupported(fmt::format("'{}', {}", descr, kind));
    }
    unsupported(fmt::format("'{}'", descr));
  }

  std::string_view rest_;
  std::string_view path_;
  NpyHeader header_;
  std::optional<std::int64_t> item_bytes_;  // Set if any dtype will do.
};

}  // namespace

NpyHeader parse_npy_dictionary(std::string_view text, const std::string& path) {
  return DictionaryParser(text, path).parse();
}

std::int64_t npy_data_bytes(std::string_view text, const std::string& path) {
  return DictionaryParser(text, path).parse_data_bytes();
}

}  // namespace wavesmith::cli
