#include "runtime/bundle/packed_run.hpp"

#include <bit>

#include "support/fail.hpp"

namespace wavesmith::detail {

void PackedRun::Memory::step_from(std::int64_t offset, const Recipe& recipe) {
  // A launch has no time to divide.
  const int size_bits = std::countr_zero(static_cast<unsigned>(byte_size(view.element)));
  const std::int64_t elements = offset_bytes >> size_bits;
  // A tensor's bounds are checked when it is packed.
  if (elements << size_bits != offset_bytes || __builtin_add_overflow(offset, elements, &view.offset) ||
      (view.rank == 0 && (view.offset < 0 || view.offset > view.size))) {
    fail("bundle \"{}\" has a view {} bytes into {} elements of {}, where none starts.", recipe.name,
         offset_bytes, view.size, name_of(view.element));
  }
}

bool PackedRun::try_places_of(const Recipe& recipe, std::span<const Argument> moved) {
  if (!is_valid) return false;
  for (std::size_t index = 0; index < moved.size(); ++index) {
    ArgumentView& view = arguments[index];
    if (const auto* tensor = std::get_if<Tensor>(&moved[index])) {
      view.start = tensor->buffer.address();
      view.size = tensor->buffer.size();
      view.offset = tensor->offset;
      view.alias_shift = RuntimeAccess::alias_shift(tensor->buffer);
    } else if (const auto* buffer = std::get_if<Buffer>(&moved[index])) {
      view.start = buffer->address();
      view.alias_shift = RuntimeAccess::alias_shift(*buffer);
    }
  }
  Formulas::Evaluation value_of(recipe.formulas, arguments);
  return std::ranges::all_of(guards,
                             [&](const Guard& guard) { return value_of(guard.formula) == guard.value; });
}

void PackedRun::move(const Recipe& recipe, const Buffer& workspace) {
  is_valid = false;
  for (Memory& memory : memories) {
    ArgumentView& view = memory.view;
    const std::uint64_t from = view.address();
    const auto before = std::tuple(view.start, view.size, view.offset);
    if (memory.source) {
      const ArgumentView& source = arguments[*memory.source];
      view.start = source.start;
      view.size = source.size;
      memory.step_from(source.offset, recipe);
    } else {
      view.start = workspace.address();
    }
    if (before != std::tie(view.start, view.size, view.offset))
      memory.program->move(memory.parameter, view, from, memory.block);
  }
  is_valid = true;
}

}  // namespace wavesmith::detail
