// What the functions of tile values ask of the block, beyond the types of their arguments.
#pragma once

#include <string_view>

#include "wavesmith/tile/tile.hpp"

namespace wavesmith::detail {

// `finish` refuses the kernel if this may differ between a block's threads. `role` names it in the error.
void require_uniform(const Builder& b, const Operand& scalar, std::string_view role);

// `store`, for a tile in a `Scratch`, which places its own barrier.
void store_to_scratch(const Builder& b, const SharedTile& to, const Tile& tile);

}  // namespace wavesmith::detail
