// Which type the commands compute in, given their input files.
#pragma once

#include <optional>
#include <span>

#include "io/npy.hpp"

namespace wavesmith::cli {

// Gives the header of raw bytes the type that `dtype` names, or refuses it. Other headers stay as they are.
NpyHeader with_known_type(NpyHeader header, std::optional<Scalar> dtype, const std::string& path);

// The narrowest floating-point format that holds every value of both. With an integer type it is f64.
Scalar common_type(Scalar a, Scalar b);

// Refuses an array of integers that f64 does not hold exactly.
void require_exact_in_f64(const NpyArray& array, const std::string& path);

// Refuses matrices of integers whose product could be rounded in f64, in any order of its terms. Each is a
// matrix or a batch, and they are known to fit each other and f64.
void require_exact_product(const NpyArray& a, const NpyArray& b);

}  // namespace wavesmith::cli
