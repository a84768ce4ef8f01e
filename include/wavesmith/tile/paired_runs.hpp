#pragma once

#include "wavesmith/tile/tiles.hpp"

namespace WAVESMITH_API wavesmith {

/// Exchanges runs of four 16-bit columns between lanes that are 16 apart, so that `store_tile` can write 16
/// bytes at once. It applies to an accumulator of AMD's 16×16 MFMAs, or a part of one, in which a wave has
/// pairs of blocks side by side. Other tiles come back unchanged. gfx950 does it in two instructions a store.
RegisterTile with_paired_runs(const RegisterTile& tile, SourceLocation where = here());

}  // namespace wavesmith
