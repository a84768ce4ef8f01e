#pragma once

#include <string>

#include "wavesmith/support/scalar.hpp"

namespace WAVESMITH_API wavesmith {

enum class AddressSpace {
  global,
  shared,   ///< The block's own shared memory (LDS on AMD).
  cluster,  ///< The shared memory of any block in a Hopper cluster.
};

/// The type of a value in one thread: a scalar, a vector of scalars, or a pointer to scalars.
struct Type {
  enum class Kind { number, pointer, tensor_map };

  static constexpr int max_length = 512;

  Scalar element = i32;
  Kind kind = Kind::number;
  AddressSpace space = AddressSpace::global;
  int length = 1;  ///< Elements of a vector; 1 for everything else.

  constexpr Type() = default;
  constexpr Type(Scalar scalar) : element(scalar) {}

  [[nodiscard]] constexpr bool is_number() const { return kind == Kind::number; }
  [[nodiscard]] constexpr bool is_pointer() const { return kind == Kind::pointer; }
  [[nodiscard]] constexpr bool is_pointer(AddressSpace into) const { return is_pointer() && space == into; }
  /// The size of a number or a vector.
  [[nodiscard]] constexpr int bytes() const { return byte_size(element) * length; }
  [[nodiscard]] std::string to_string() const;

  friend constexpr bool operator==(const Type&, const Type&) = default;
};

constexpr Type vector_of(Scalar element, int length) {
  Type type(element);
  type.length = length;
  return type;
}

constexpr Type pointer_to(Scalar element, AddressSpace space = AddressSpace::global) {
  Type type(element);
  type.kind = Type::Kind::pointer;
  type.space = space;
  return type;
}

}  // namespace wavesmith
