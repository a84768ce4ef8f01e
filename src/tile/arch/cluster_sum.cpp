#include "wavesmith/tile/cluster_sum.hpp"

#include "tile/helpers.hpp"
#include "wavesmith/builder/hopper.hpp"

namespace wavesmith::hopper {

using namespace detail;

constexpr int vector_length = 4;

ClusterSum::ClusterSum(const Builder& b, Team team, int slots, SourceLocation where)
    : b_(b),
      team_(team),
      vectors_(slots / vector_length),
      vectors_per_slice_(static_cast<int>(ceil_div(vectors_, b.options().cluster))) {
  const SourceScope scope(b, where);
  require(scope, b.options().cluster > 1 && slots > 0 && slots % vector_length == 0,
          "a `ClusterSum` needs two or more blocks and a multiple of 4 slots, not {} and {}.",
          b.options().cluster, slots);
  inbox_ =
      b.shared("cluster_inbox", f32,
               std::int64_t{b.options().cluster - 1} * vectors_per_slice_ * team.size(b) * vector_length);
  cluster_start_barrier(b);  // A block's memory may be written only once it has started.
}

void ClusterSum::add_up(const RegisterTile& tile, const std::function<void(const RegisterTile&)>& body,
                        SourceLocation where) const {
  const SourceScope scope(b_, where);
  const Type wanted = vector_of(f32, vectors_ * vector_length);
  require(scope, tile.values.type() == wanted, "this `ClusterSum` reduces {}, not {}.", wanted.to_string(),
          tile.values.type().to_string());
  const int blocks = b_.options().cluster;
  const int stride = team_.size(b_) * vector_length;
  const Value rank = cluster_rank(b_);
  const Value inbox = inbox_ + team_.thread(b_) * vector_length;
  const auto first_vector = [&](int owner) { return owner * vectors_ / blocks; };
  const auto own = [&](int vector) { return slice(tile.values, vector * vector_length, vector_length); };

  for (int owner = 0; owner < blocks; ++owner) {
    // An inbox has no place for its owner's own slice.
    const Value place =
        map_to_rank(inbox + (rank - cast(rank > owner, i32)) * (vectors_per_slice_ * stride), owner);
    for (int vector = first_vector(owner); vector < first_vector(owner + 1); ++vector)
      b_.store_if(rank != owner, place + (vector - first_vector(owner)) * stride, own(vector));
  }
  cluster_barrier(b_);

  for (int owner = 0; owner < blocks; ++owner) {
    const int first = first_vector(owner);
    const int count = first_vector(owner + 1) - first;
    if (count == 0) continue;
    b_.when(rank == owner, [&] {
      std::vector<Value> sums(count);
      for (int i = 0; i < count; ++i) {
        for (int sender = 0; sender < blocks; ++sender) {
          const int place = (sender > owner ? sender - 1 : sender) * vectors_per_slice_ + i;
          const Value part =
              sender == owner ? own(first + i) : b_.load(inbox + place * stride, vector_length);
          sums[i] = sender == 0 ? part : sums[i] + part;
        }
      }
      call_back(b_, body, tile.part(first * vector_length, count * vector_length).with(concat(sums)));
    });
  }
}

void ClusterSum::stand_by(SourceLocation where) const { cluster_barrier(b_, where); }

}  // namespace wavesmith::hopper
