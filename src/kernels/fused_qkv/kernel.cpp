// The two rows of weights whose results rotate together are a pair of the weight stream, so RoPE and the
// write are its epilogue. A norm over each head needs the results of many blocks, and so a second kernel.
#include "kernels/append_kv/destination.hpp"
#include "kernels/division.hpp"
#include "kernels/fused_qkv/definition.hpp"
#include "kernels/rope/rotation.hpp"
#include "wavesmith/builder/math.hpp"
#include "wavesmith/builder/streaming.hpp"
#include "wavesmith/builder/wave.hpp"
#include "wavesmith/tile/dependent_launch.hpp"
#include "wavesmith/tile/register_math.hpp"

namespace wavesmith::kernels {
namespace {

// Heads are counted through Q, K and V. All values are i32.
class HeadWriter {
 public:
  HeadWriter(const Builder& b, const Specialization& given)
      : b_(b),
        given_(given),
        head_dim_(static_cast<int>(given.as<ProjectionSpec>().head_dim)),
        kv_heads_(static_cast<int>(given.as<ProjectionSpec>().kv_heads)),
        q_heads_(static_cast<int>(given.as<ProjectionSpec>().rows) / head_dim_ - 2 * kv_heads_),
        rotary_pairs_(given.has("rotary_dim") ? static_cast<int>(given.integer("rotary_dim")) / 2
                                              : int{given.has("base")} * head_dim_ / 2),
        q_(b.tensor_param("q", {given.dtype("q"), 3})),
        k_pages_(b.tensor_param("k_pages", {given.dtype("k_pages"), 4})),
        v_pages_(b.tensor_param("v_pages", k_pages_.format)),
        k_scale_(b.param("k_scale", f32)),
        v_scale_(b.param("v_scale", f32)),
        finder_(b, given) {
    if (given.has("positions"))
      positions_ = b.tensor_param("positions", {given.dtype("positions"), 1, std::nullopt});
  }

  [[nodiscard]] int head_dim() const { return head_dim_; }
  [[nodiscard]] Value is_query(const Value& head) const { return head < q_heads_; }
  [[nodiscard]] Value is_value(const Value& head) const { return head >= q_heads_ + kv_heads_; }
  [[nodiscard]] Value head_of(const Value& pair) const { return quotient_of(pair, head_dim_ / 2); }
  [[nodiscard]] Value in_head(const Value& pair) const { return remainder_of(pair, head_dim_ / 2); }

  // Of a pair within a head. Elements that do not rotate pair up with their neighbours.
  [[nodiscard]] RowPair columns_of(const Value& pair) const {
    if (given_.flag("interleaved")) return {2 * pair, 2 * pair + 1};
    if (2 * rotary_pairs_ == head_dim_) return {pair, pair + rotary_pairs_};
    const Value rotates = pair < rotary_pairs_;
    return {select(rotates, pair, 2 * pair), select(rotates, pair + rotary_pairs_, 2 * pair + 1)};
  }

  // All that `write` needs beside the sums, which can be worked out while they are on their way.
  [[nodiscard]] std::vector<Value> look_up(const Value& token, const Value& head, const Value& pair) const {
    const Destination to = finder_.find(token, cast(q_.extents[0], i32), k_pages_);
    const Value position = positions_ ? b_.load(positions_->data + token * positions_->strides[0]) : to.index;
    const Value frequency =
        rotary_pairs_ > 0 ? frequency_of(b_, given_, rotary_pairs_, pair) : b_.constant(f64, 0);
    const Value factor = 1 / select(is_value(head), v_scale_, k_scale_);
    const Value pinned = compute_here(b_, concat({bitcast(frequency, vector_of(f32, 2)), factor}));
    return {to.exists, to.page, to.row, position, bitcast(slice(pinned, 0, 2), f64), pinned[2]};
  }

  void write(const Value& token, const Value& head, const Value& pair, Value both,
             const std::vector<Value>& found) const {
    enum : std::uint8_t { exists, page, row, position, frequency, factor };
    if (rotary_pairs_ > 0) {
      both = select(!is_value(head) && pair < rotary_pairs_,
                    rotate_pair(given_, found[frequency], found[position], both), both);
    }
    const RowPair columns = columns_of(pair);
    const auto put = [&](const Value& to, const Value& values) {
      b_.store(to + columns.low, cast(values[0], to.type().element));
      b_.store(to + columns.high, cast(values[1], to.type().element));
    };
    const auto row_in = [&](const TensorParam& pages, int first_head) {
      return pages.data + (found[page] * pages.strides[0] + (head - first_head) * pages.strides[1] +
                           found[row] * pages.strides[2]);
    };
    b_.when(is_query(head), [&] { put(q_.data + (token * q_.strides[0] + head * q_.strides[1]), both); });
    b_.when(!is_query(head) && found[exists], [&] {
      put(select(is_value(head), row_in(v_pages_, q_heads_ + kv_heads_), row_in(k_pages_, q_heads_)),
          both * found[factor]);
    });
  }

 private:
  const Builder& b_;
  const Specialization& given_;
  int head_dim_, kv_heads_, q_heads_, rotary_pairs_;
  TensorParam q_, k_pages_, v_pages_;
  Value k_scale_, v_scale_;
  DestinationFinder finder_;
  std::optional<TensorParam> positions_;
};

ProjectionEpilogue writing_epilogue(const Builder& b, const Specialization& spec, const Value& tokens) {
  const auto writer = std::make_shared<const HeadWriter>(b, spec);
  return {.rows =
              [=](const Value& pair) {
                const Value first = writer->head_of(pair) * writer->head_dim();
                const RowPair columns = writer->columns_of(writer->in_head(pair));
                return RowPair{first + columns.low, first + columns.high};
              },
          .preload =
              [=](const PairPlace& place) {
                return writer->look_up(min(place.token, tokens - 1), writer->head_of(place.pair),
                                       writer->in_head(place.pair));
              },
          .finish =
              [=](const PairPlace& place, const RowPair& sums, const std::vector<Value>& found) {
                b.when(place.inside, [&] {
                  writer->write(place.token, writer->head_of(place.pair), writer->in_head(place.pair),
                                concat({sums.low, sums.high}), found);
                });
              }};
}

// Leaves the sums in the workspace, as f32 [tokens, rows].
ProjectionEpilogue storing_epilogue(const Builder& b, std::int64_t rows) {
  const Value sums = b.param("sums", pointer_to(f32));
  const int half = static_cast<int>(rows / 2);
  return {.rows = [=](const Value& pair) { return RowPair{pair, pair + half}; },
          .finish =
              [=](const PairPlace& place, const RowPair& own, const std::vector<Value>&) {
                const Value row = sums + cast(place.token, i64) * rows;
                b.store_if(place.inside, row + place.rows.low, own.low);
                b.store_if(place.inside, row + place.rows.high, own.high);
              }};
}

// A wave for each head of each token.
Kernel build_head_norm(const Target& target, const Specialization& given) {
  const auto& spec = given.as<ProjectionSpec>();
  const Builder b("fused_qkv_heads", target, {.threads = target.wave_size});
  const HeadWriter writer(b, given);
  const Value sums = b.param("sums", pointer_to(f32));
  const Value q_weight = b.param("q_norm_weight", pointer_to(given.dtype("x")));
  const Value k_weight = b.param("k_norm_weight", q_weight.type());
  const Value head = b.block_id(), token = b.block_id(1);
  const Value weight = select(writer.is_query(head), q_weight, k_weight);
  prefetch_to_l2(weight + min(b.lane_id() * 64, writer.head_dim() - 1));
  follow_previous_kernel(b, given);

  struct Held {
    Value pair, exists, sums, weights;
    std::vector<Value> found = {};
  };
  std::vector<Held> held;
  Value squares = b.constant(f32, 0);
  const Value row = sums + (cast(token, i64) * spec.rows + head * writer.head_dim());
  for (int first = 0; first < writer.head_dim() / 2; first += target.wave_size) {
    const Value pair = first + b.lane_id(), exists = pair < writer.head_dim() / 2;
    const auto load = [&, columns = writer.columns_of(pair)](const Value& from) {
      return cast(concat({b.load_if(exists, from + columns.low), b.load_if(exists, from + columns.high)}),
                  f32);
    };
    const Value own = held.emplace_back(Held{pair, exists, load(row), load(weight)}).sums;
    squares = fma(own[0], own[0], fma(own[1], own[1], squares));
  }
  for (Held& one : held) one.found = writer.look_up(token, head, one.pair);
  const Value factor =
      rsqrt(fma(wave_reduce(squares, std::plus<>()), 1.0 / writer.head_dim(), given.real("epsilon")));
  for (const Held& one : held) {
    const Value both = select(writer.is_value(head), one.sums, one.sums * factor * one.weights);
    b.when(one.exists, [&] { writer.write(token, head, one.pair, both, one.found); });
  }
  return b.finish();
}

}  // namespace

BundleVariant build_qkv(const Target& target, const Specialization& spec, const StreamProblem& problem,
                        const StreamConfig& config) {
  if (const std::optional<std::string> mismatch = target.fp8_mismatch(spec.dtype("k_pages")))
    throw Error("\"k_pages\": " + *mismatch);
  const bool normalizes_heads = spec.has("q_norm_weight");
  BundleVariant variant =
      projection_variant(target, spec, problem, config, [&](const Builder& b, const Value& tokens) {
        return normalizes_heads ? storing_epilogue(b, problem.n) : writing_epilogue(b, spec, tokens);
      });
  if (!normalizes_heads) return variant;
  const BundleView sums{.offset_bytes = variant.workspace_bytes};
  variant.workspace_bytes += " + tokens * rows * 4";
  variant.launches.back().arguments["sums"] = sums;
  variant.launches.push_back(
      {build_head_norm(target, spec), {"rows / head_dim", "tokens"}, {{"sums", sums}}});
  return variant;
}

}  // namespace wavesmith::kernels
