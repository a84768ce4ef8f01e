#pragma once

#include "wavesmith/operator/tuning_file.hpp"

namespace wavesmith::detail {

// From the default file. A result matters more than its speed, so a file that is refused costs one warning on
// stderr, and no more.
std::optional<Settings> stored_winner(const Device& device, const Specialization& spec);

// How often this process has written any tuning file.
std::uint64_t tuning_files_written();

}  // namespace wavesmith::detail
