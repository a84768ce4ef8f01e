// The rules for what a kernel declares: its name, options, types and parameters.
#include <algorithm>

#include "ir/verifier.hpp"
#include "support/bits.hpp"
#include "support/fail.hpp"

namespace wavesmith::ir {
namespace {

constexpr std::size_t max_name_length = 256;

void verify_im2col(const TensorBox& box, SourceLocation where) {
  const auto spatial = static_cast<int>(box.walk.size());
  if (spatial > 3 || spatial + 2 != std::ssize(box.axes)) {
    fail(where,
         "an im2col map has 1 to 3 spatial axes beside the images and the channels; this has {} of {} axes.",
         spatial, box.axes.size());
  }
  const auto require_range = [&](std::string_view what, int value, int lowest, int highest) {
    if (value < lowest || value > highest) {
      fail(where, "in an im2col map of {} axes, {} must be {} to {}, not {}.", box.axes.size(), what, lowest,
           highest, value);
    }
  };
  require_range("`channels`", box.extents[0], 1, 256);
  require_range("`pixels`", box.extents[1], 1, 1024);
  const int reach = 1 << (im2col_bits(spatial) - 1);
  for (const WalkedAxis& axis : box.walk) {
    require_range("a `lower` corner", axis.lower, -reach, reach - 1);
    require_range("an `upper` corner", axis.upper, -reach, reach - 1);
    require_range("a traversal `stride`", axis.stride, 1, 8);
  }
}

void verify_box(const Function& function, const ArgumentSlot& slot, SourceLocation where) {
  const Parameter& parameter = function.parameters[slot.parameter];
  const auto& format = std::get<TensorFormat>(parameter.type);
  const TensorBox& box = slot.box;
  if (!function.target->has(Feature::tma))
    fail(where, "tensor maps need {}; {} has no TMA.", Target::names_with(Feature::tma),
         function.target->name);
  if (format.alignment < 16) {
    fail(where,
         "TMA needs a tensor aligned to 16 bytes, and \"{}\" promises {}.\n  Set `alignment = 16` in its "
         "format.",
         parameter.name, format.alignment);
  }
  if (box.is_im2col()) {
    verify_im2col(box, where);
  } else if (std::ranges::any_of(box.extents, [](int extent) { return extent < 1 || extent > 256; })) {
    fail(where, "each side of a TMA box is 1 to 256 elements; these are {}, innermost first.",
         joined(box.extents));
  }
  const int swizzle = box.swizzle_bytes;
  if (swizzle != 0 && swizzle != 32 && swizzle != 64 && swizzle != 128) {
    fail(where, "a swizzle is 0, 32, 64 or 128 bytes wide, not {}.", swizzle);
  }
  const int row_bytes = box.extents[0] * byte_size(format.element);
  if (row_bytes % 16 != 0 || (swizzle != 0 && row_bytes != swizzle)) {
    fail(where,
         "this TMA box has rows of {} bytes.\n  They must be a multiple of 16, and as wide as any swizzle "
         "({}).",
         row_bytes, swizzle);
  }
}

}  // namespace

void verify_name(std::string_view what, std::string_view name, SourceLocation where) {
  const auto is_letter = [](char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); };
  const auto is_allowed = [&](char c) { return is_letter(c) || (c >= '0' && c <= '9') || c == '_'; };
  if (name.empty() || name.size() > max_name_length || !is_letter(name[0]) ||
      !std::ranges::all_of(name, is_allowed)) {
    std::string shown(name.substr(0, max_name_length + 1));
    std::ranges::replace_if(shown, [](char c) { return c < ' ' || c > '~'; }, '?');
    fail(where, "\"{}\" cannot name a {}.\n  Use a letter, then letters, digits and underscores, {} at most.",
         shown, what, max_name_length);
  }
}

void verify_type(Type type, SourceLocation where) {
  if (type.length < 1 || type.length > (type.is_number() ? Type::max_length : 1)) {
    fail(where, "a vector has 1 to {} numbers, not {}.", Type::max_length, type.length);
  }
  if (type.is_pointer() && type.element == i1) fail(where, "i1 has no form in memory.\n  Use u8.");
}

void verify_options(const Function& function, SourceLocation where) {
  const Target& target = *function.target;
  const KernelOptions& options = function.options;
  if (options.threads < 1 || options.threads > target.max_threads) {
    fail(where, "a block on {} has 1 to {} threads, not {}.", target.name, target.max_threads,
         options.threads);
  }
  if (options.cluster < 1 || options.cluster > target.max_cluster) {
    fail(where, "a cluster on {} has 1 to {} blocks, not {}.", target.name, target.max_cluster,
         options.cluster);
  }
  const std::int64_t waves = ceil_div(options.threads, target.wave_size);
  const auto fitting = std::min<std::int64_t>(target.max_blocks_per_unit,
                                              target.max_threads_per_unit / (waves * target.wave_size));
  if (options.min_blocks_per_unit < 1 || options.min_blocks_per_unit > fitting) {
    fail(where, "a compute unit holds 1 to {} blocks of {} threads, and `min_blocks_per_unit` is {}.",
         fitting, options.threads, options.min_blocks_per_unit);
  }
}

void verify_format(const TensorFormat& format, SourceLocation where) {
  verify_type(pointer_to(format.element), where);
  if (format.rank < 1 || format.rank > 5) fail(where, "a tensor has 1 to 5 axes, not {}.", format.rank);
  if (format.contiguous_axis &&
      (*format.contiguous_axis < -format.rank || *format.contiguous_axis >= format.rank)) {
    fail(where, "a tensor of {} axes has no axis {}.", format.rank, *format.contiguous_axis);
  }
  if (format.alignment != 0 && !is_power_of_two(format.alignment)) {
    fail(where, "an alignment is a power of two, not {}.", format.alignment);
  }
  if (format.extent_multiple < 1)
    fail(where, "`extent_multiple` is at least 1, not {}.", format.extent_multiple);
  if (format.max_pitch.value_or(1) < 1)
    fail(where, "`max_pitch` is at least 1, not {}.", format.max_pitch.value_or(1));
}

void verify_slot(const Function& function, const ArgumentSlot& slot, SourceLocation where) {
  verify_type(slot.type, where);
  if (slot.field == ArgumentSlot::Field::tensor_map) {
    verify_box(function, slot, where);
  } else if (!slot.type.is_pointer(AddressSpace::global) &&
             (!slot.type.is_number() || slot.type.length > 1 || slot.type.element == i1)) {
    fail(where, "a parameter cannot be {}.\n  Pass a number of 8 bits or more, a global pointer or a tensor.",
         slot.type.to_string());
  }
  if (slot.offset + slot.bytes() > max_argument_bytes) {
    fail(where, "the parameters take {} bytes, and the limit is {}.\n  Pass a pointer to them instead.",
         slot.offset + slot.bytes(), max_argument_bytes);
  }
}

}  // namespace wavesmith::ir
