// Which type the commands compute in, given their input files, and how the files are rounded to it.
#pragma once

#include <optional>

#include "io/npy.hpp"
#include "wavesmith/runtime/buffer.hpp"

namespace wavesmith::cli {

// Gives the header of raw bytes the type that `dtype` names, or refuses it. Other headers stay as they are.
NpyHeader with_known_type(NpyHeader header, std::optional<Scalar> dtype, const std::string& path);

// The narrowest floating-point format that holds every value of both. With an integer type it is f64.
Scalar common_type(Scalar a, Scalar b);

// Refuses an array of integers that f64 does not hold exactly.
void require_exact_in_f64(const NpyArray& array, const std::string& path);

// Refuses two batches of whole numbers whose product could be rounded in f64, in any order of its terms.
void require_exact_product(const Tensor& a, const Tensor& b);

// The array's elements as `format`, in the order that they are stored, each rounded once to nearest even. It
// refuses a value that the format cannot hold, since an infinity or a clamp would spoil the result silently.
std::vector<std::byte> round_elements(const NpyArray& array, Scalar format, const std::string& path);

}  // namespace wavesmith::cli
