#include "io/npy.hpp"

#include <algorithm>
#include <limits>
#include <numeric>

#include "messages.hpp"
#include "shape.hpp"

namespace wavesmith::cli {
namespace {

constexpr std::string_view magic = "\x93NUMPY";

std::uint64_t bits_in(std::string_view bytes, bool big_endian) {
  std::uint64_t bits = 0;
  for (std::size_t i = 0; i < bytes.size(); ++i)
    bits = bits << 8 | static_cast<unsigned char>(bytes[big_endian ? i : bytes.size() - 1 - i]);
  return bits;
}

std::string read_header_part(InputFile& file, std::size_t count) {
  std::string part = file.read(count);
  if (part.size() < count) refuse("\"{}\" is truncated: it ends inside its header.", file.path());
  return part;
}

// What comes before the dictionary, and the dictionary.
std::pair<std::string, std::string> read_header_parts(InputFile& file) {
  const std::string start = file.read(magic.size());
  if (start.empty()) refuse("\"{}\" is empty, so it is not a .npy file.", file.path());
  if (start.starts_with("PK"))
    refuse("\"{}\" is a zip archive such as .npz, not a .npy file.\n  Save each array with numpy.save.",
           file.path());
  if (!magic.starts_with(start))
    refuse("\"{}\" is not a .npy file.\n  Save the array with numpy.save.", file.path());

  const std::string version = read_header_part(file, 2);
  const int major = static_cast<unsigned char>(version[0]);
  const int minor = static_cast<unsigned char>(version[1]);
  if (major < 1 || major > 3 || minor != 0)
    refuse("\"{}\" has .npy version {}.{}; versions 1.0, 2.0 and 3.0 are supported.", file.path(), major,
           minor);

  constexpr std::uint64_t longest_header = 1 << 20;
  const std::string length_bytes = read_header_part(file, major == 1 ? 2 : 4);
  const std::uint64_t length = bits_in(length_bytes, false);
  if (length > longest_header)
    refuse("\"{}\" claims a header of {} bytes, and the limit is {}.", file.path(), length, longest_header);
  return {start + version + length_bytes, read_header_part(file, length)};
}

// `array` names what takes those bytes.
std::string read_data(InputFile& file, std::size_t bytes, std::string_view array) {
  std::string data = file.read(bytes);
  if (data.size() < bytes) {
    refuse("\"{}\" is truncated: {} takes {} bytes, and only {} follow the header.", file.path(), array,
           bytes, data.size());
  }
  if (!file.read(1).empty()) {
    refuse("\"{}\" is too long: it goes on after the {} bytes that {} takes.\n  Save one array a file.",
           file.path(), bytes, array);
  }
  return data;
}

}  // namespace

std::vector<std::int64_t> NpyHeader::strides() const {
  std::vector<std::int64_t> result(extents.size());
  // Beside an extent of 0, the others may be too large to multiply.
  const bool empty = element_count(extents) == 0;
  std::int64_t stride = 1;
  for (std::size_t i = 0; i < extents.size(); ++i) {
    const std::size_t axis = fortran_order ? i : extents.size() - 1 - i;
    result[axis] = stride;
    stride *= empty ? 0 : extents[axis];
  }
  return result;
}

std::vector<std::int64_t> NpyHeader::index_of(std::int64_t position) const {
  std::vector<std::int64_t> index = strides();
  for (std::size_t axis = 0; axis < index.size(); ++axis)
    index[axis] = position / index[axis] % extents[axis];
  return index;
}

long double NpyArray::value(std::int64_t position) const {
  static_assert(std::numeric_limits<long double>::digits >= 64);
  const std::size_t size = byte_size(header.element);
  const std::uint64_t bits = bits_in(std::string_view(data).substr(position * size, size), header.big_endian);
  switch (header.element) {
    case i1: return bits != 0 ? 1 : 0;
    case u64: return static_cast<long double>(bits);
    case i64: return static_cast<long double>(static_cast<std::int64_t>(bits));
    default: return decode(header.element, bits);
  }
}

NpyHeader read_npy_header(InputFile& file) {
  return parse_npy_dictionary(read_header_parts(file).second, file.path());
}

NpyArray read_npy_data(InputFile& file, const NpyHeader& header) {
  return {header,
          read_data(file, element_count(header.extents) * byte_size(header.element),
                    fmt::format("shape {} of {}", tuple_text(header.extents), name_of(header.element)))};
}

NpyArray in_c_order(NpyArray array) {
  if (!array.header.fortran_order) return array;
  NpyArray ordered = array;
  ordered.header.fortran_order = false;
  const std::vector<std::int64_t> strides = ordered.header.strides();
  const int size = byte_size(array.header.element);
  for (std::int64_t position = 0; position < std::ssize(array.data) / size; ++position) {
    const std::vector<std::int64_t> index = array.header.index_of(position);
    const std::int64_t place =
        std::inner_product(index.begin(), index.end(), strides.begin(), std::int64_t{0});
    std::copy_n(&array.data[position * size], size, &ordered.data[place * size]);
  }
  return ordered;
}

RawNpyArray read_raw_npy(InputFile& file) {
  const auto [preamble, dictionary] = read_header_parts(file);
  const std::int64_t bytes = npy_data_bytes(dictionary, file.path());
  require_host_memory(2 * static_cast<double>(bytes), fmt::format("\"{}\"", file.path()));
  return {preamble + dictionary, read_data(file, bytes, "its array")};
}

void write_npy(const OutputFile& file, Scalar element, const std::vector<std::int64_t>& extents,
               std::span<const std::byte> data) {
  constexpr std::size_t alignment = 64;
  constexpr std::size_t preamble_bytes = magic.size() + 4;
  std::string text = fmt::format("{{'descr': '<f{}', 'fortran_order': False, 'shape': {}, }}",
                                 byte_size(element), tuple_text(extents));
  text.append(alignment - 1 - (preamble_bytes + text.size()) % alignment, ' ');
  text += '\n';
  const std::string version_and_length = {1, 0, static_cast<char>(text.size()),
                                          static_cast<char>(text.size() >> 8)};
  const std::string header = std::string(magic) + version_and_length + text;
  file.replace({std::as_bytes(std::span(header)), data});
}

}  // namespace wavesmith::cli
