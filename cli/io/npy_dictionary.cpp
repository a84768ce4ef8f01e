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

 private:
  [[noreturn]] void damaged(std::string_view wanted) const {
    refuse("\"{}\" has a damaged .npy header: expected {}.", path_, wanted);
  }

  [[noreturn]] void unsupported(std::string_view dtype) const {
    refuse(
        "\"{}\" has an unsupported dtype: {}.\n  The dtypes are float16, float32, float64, the integers and "
        "bool. "
        "Convert the array with astype.",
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
    if (key == "descr") {
      if (accept("[")) unsupported("structured");
      read_dtype(quoted());
    } else if (key == "fortran_order") {
      header_.fortran_order = accept("True");
      if (!header_.fortran_order && !accept("False")) damaged("True or False");
    } else if (key == "shape") {
      expect("(");
      items_until(")", [&] { read_extent(); });
    } else {
      damaged("only the keys descr, fortran_order and shape");
    }
  }

  void read_extent() {
    const auto extent = parse_count(take(rest_.find_first_not_of("0123456789")));
    if (!extent) damaged("a shape of whole numbers from 0 to 2^63 - 1");
    accept("L");  // Python 2 wrote this after long integers.
    header_.extents.push_back(*extent);
  }

  void read_dtype(std::string_view descr) {
    static constexpr auto dtypes = std::to_array<std::pair<std::string_view, Scalar>>({{"b1", i1},
                                                                                       {"i1", i8},
                                                                                       {"i2", i16},
                                                                                       {"i4", i32},
                                                                                       {"i8", i64},
                                                                                       {"u1", u8},
                                                                                       {"u2", u16},
                                                                                       {"u4", u32},
                                                                                       {"u8", u64},
                                                                                       {"f2", f16},
                                                                                       {"f4", f32},
                                                                                       {"f8", f64}});
    const std::string_view code = descr.substr(descr.find_first_of("<>|=") == 0 ? 1 : 0);
    header_.big_endian = descr.starts_with('>');
    for (const auto& [name, scalar] : dtypes) {
      if (name != code) continue;
      header_.element = scalar;
      return;
    }
    static constexpr auto kinds = std::to_array<std::pair<char, std::string_view>>(
        {{'c', "complex"},
         {'O', "object"},
         {'U', "text"},
         {'S', "bytes"},
         {'M', "datetime"},
         {'m', "timedelta"},
         {'f', "an unusual float"},
         {'V', "raw bytes, which is how NumPy saves bfloat16 and fp8"}});
    for (const auto& [letter, kind] : kinds) {
      if (code.starts_with(letter)) unsupported(fmt::format("'{}', {}", descr, kind));
    }
    unsupported(fmt::format("'{}'", descr));
  }

  std::string_view rest_;
  std::string_view path_;
  NpyHeader header_;
};

}  // namespace

NpyHeader parse_npy_dictionary(std::string_view text, const std::string& path) {
  return DictionaryParser(text, path).parse();
}

}  // namespace wavesmith::cli
