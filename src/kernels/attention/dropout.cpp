#include "kernels/attention/dropout.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>

#include "kernels/host_philox.hpp"
#include "wavesmith/builder/wave.hpp"
#include "wavesmith/tile/register_math.hpp"
#include "wavesmith/tile/tile.hpp"

namespace wavesmith::kernels {
namespace {

std::uint32_t dropout_threshold(double probability) {
  return static_cast<std::uint32_t>(std::min(std::round(probability * 0x1p32), 0x1p32 - 1));
}

// A Weyl sequence, and then a round of xorshift and multiplication. A tile's indices differ by constants, so
// its first multiplication folds away.
template <typename Word>
Word odd_hash(const Word& index, const Word& first_secret, const Word& second_secret) {
  const Word spread = index * 0x9E3779B9U + first_secret;
  const Word mixed = (spread ^ (spread >> 16) ^ second_secret) * 0x7FEB352DU;
  return (mixed ^ (mixed >> 15)) | 1U;
}

}  // namespace

void declare_dropout(Signature& s) {
  s.real("dropout", {},
         "The probability that a weight is set to zero after the softmax. The others are divided by "
         "1 - dropout. The log-sum-exp does not change.")
      .within(0, 1);
  s.integer("seed", {},
            "The seed of dropout's mask, which otherwise depends only on `offset` and on the indices of the "
            "sequence, the head, the query and the key. The default is 0.")
      .at_run_time()
      .only_with("dropout");
  s.integer("offset", {}, "Selects one of a seed's independent masks. The default is 0.")
      .at_run_time()
      .only_with("dropout");
  s.input("random_state", {{"seed_and_offset", "2"}}, "i64",
          "Two numbers that are added to `seed` and `offset` on the device, so that a graph's replays can "
          "differ.")
      .nullable()
      .only_with("dropout");
}

double dropout_of(const Bindings& bindings) { return bindings.has("dropout") ? bindings.real("dropout") : 0; }

void pass_missing_dropout_arguments(const Bindings& bindings, BundleLaunch& launch) {
  for (const char* name : {"seed", "offset"}) {
    // In this order, since an operator without dropout has no such argument to ask about.
    if (std::ranges::count(launch.kernel.parameters(), name, &Parameter::name) > 0 && !bindings.has(name))
      launch.arguments[name] = "0";
  }
}

DropoutMask::DropoutMask(std::array<Value, 4> words, double probability)
    : words_(std::move(words)), threshold_(dropout_threshold(probability)) {}

Value DropoutMask::keeps(const Value& query, const Value& key) const {
  return odd_hash(cast(query, u32), words_[0], words_[1]) * odd_hash(cast(key, u32), words_[2], words_[3]) >
         threshold_;
}

Value DropoutMask::keeps(const RegisterTile& like, const Value& first_query, const Value& first_key,
                         Axis of_queries) const {
  const auto query_first = [&](const auto& cell) {
    return of_queries == Axis::row ? std::array{cell.row, cell.column} : std::array{cell.column, cell.row};
  };
  // A thread hashes each of its queries, and each of its keys, once.
  std::array<std::map<int, Value>, 2> hashes;
  std::vector<Value> kept;
  const bool is_separable = like.layout.is_separable();
  const auto draw = [&](const Value& element, const Cell<Value>& cell) {
    const int slot = like.first_slot + static_cast<int>(kept.size());
    const std::array places = query_first(is_separable ? like.layout.element_at(0, slot) : Cell{slot, slot});
    const auto hash = [&](std::size_t side) {
      Value& word = hashes.at(side)[places.at(side)];
      if (word.empty())
        word = odd_hash(cast(query_first(cell).at(side), u32), words_.at(2 * side), words_.at(2 * side + 1));
      return word;
    };
    const Value of_query = hash(0);
    kept.push_back(of_query * hash(1) > threshold_);
    return element;
  };
  const std::array origin = query_first(Cell<Value>{first_query, first_key});
  map_cells(like, {origin[0], origin[1]}, draw);
  return concat(kept);
}

Dropout::Dropout(const Builder& b, double probability)
    : b_(b),
      probability_(probability),
      seed_(b.param("seed", i64)),
      offset_(b.param("offset", i64)),
      random_state_(b.param("random_state", pointer_to(i64))) {}

DropoutMask Dropout::mask_of(const Value& sequence, const Value& head) const {
  const auto words_of = [&](const Value& given, int place) {
    const Value sum =
        cast(given, u64) + cast(b_.load_if(address_of(random_state_) != 0, random_state_ + place), u64);
    return std::array{uniform(cast(sum, u32)), uniform(cast(sum >> 32, u32))};
  };
  const std::array seed = words_of(seed_, 0);
  const std::array offset = words_of(offset_, 1);
  return {philox({offset[0], offset[1], cast(head, u32), cast(sequence, u32)}, seed), probability_};
}

ExactDropout::ExactDropout(const Call& call, const Comparison& comparison, std::int64_t sequence,
                           std::int64_t head)
    : probability_(dropout_of(call)) {
  if (probability_ == 0) return;
  const auto number = [&](const char* name, std::int64_t place) {
    std::uint64_t added = 0;
    if (call.has("random_state")) {
      // A double cannot hold every i64.
      const HostTensor& state = comparison.input("random_state");
      std::memcpy(&added, state.bytes->data() + (state.offset + place) * byte_size(i64), sizeof added);
    }
    return static_cast<std::uint64_t>(
               call.has(name) ? std::get<std::int64_t>(call.attribute(call.signature().index_of(name))) : 0) +
           added;
  };
  const std::uint64_t offset = number("offset", 1);
  words_ = host_philox({static_cast<std::uint32_t>(offset), static_cast<std::uint32_t>(offset >> 32),
                        static_cast<std::uint32_t>(head), static_cast<std::uint32_t>(sequence)},
                       number("seed", 0));
}

double ExactDropout::factor(std::int64_t query, std::int64_t key) const {
  if (probability_ == 0) return 1;
  const std::uint32_t draw = odd_hash(static_cast<std::uint32_t>(query), words_[0], words_[1]) *
                             odd_hash(static_cast<std::uint32_t>(key), words_[2], words_[3]);
  return draw > dropout_threshold(probability_) ? dropout_scale(probability_) : 0;
}

}  // namespace wavesmith::kernels
