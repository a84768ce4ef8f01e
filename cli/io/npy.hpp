// NumPy's .npy format, versions 1 to 3.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "io/files.hpp"
#include "wavesmith/support/scalar.hpp"

namespace wavesmith::cli {

struct NpyHeader {
  Scalar element = f32;
  bool big_endian = false;
  bool fortran_order = false;
  std::vector<std::int64_t> extents;
  // Set, as to "|V1", if the file does not say what its bytes mean. `element` then only gives their size.
  std::string raw_dtype;

  // In elements.
  [[nodiscard]] std::vector<std::int64_t> strides() const;
  // The index of the element that is stored at `position`.
  [[nodiscard]] std::vector<std::int64_t> index_of(std::int64_t position) const;
};

// The elements of a file, in the order that it stores them.
struct NpyArray {
  NpyHeader header;
  std::string data;

  // Exact, for 64-bit integers too.
  [[nodiscard]] long double value(std::int64_t position) const;
};

// Reading takes two steps, so that shapes can be judged before any data is held.
NpyHeader read_npy_header(InputFile& file);
NpyArray read_npy_data(InputFile& file, const NpyHeader& header);

NpyArray in_c_order(NpyArray array);

// A file of any dtype that has a fixed size, as it is.
struct RawNpyArray {
  std::string header;  // All that comes before the data.
  std::string data;
};

RawNpyArray read_raw_npy(InputFile& file);

// `data` is f16, f32 or f64, in C order.
void write_npy(const OutputFile& file, Scalar element, const std::vector<std::int64_t>& extents,
               std::span<const std::byte> data);

// The header's text, which is a Python dictionary. `path` is for messages.
NpyHeader parse_npy_dictionary(std::string_view text, const std::string& path);
// The bytes of data that it announces, whatever the dtype.
std::int64_t npy_data_bytes(std::string_view text, const std::string& path);

}  // namespace wavesmith::cli
