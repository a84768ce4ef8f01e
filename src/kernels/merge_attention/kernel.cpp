// Some threads of one block share a row, with a vector each. Each works out the parts' weights for itself,
// which takes less time than passing them round.
#include <algorithm>
#include <bit>
#include <cmath>
#include <map>

#include <fmt/core.h>

#include "kernels/merge_attention/definition.hpp"
#include "wavesmith/builder/math.hpp"
#include "wavesmith/tile/dependent_launch.hpp"

namespace wavesmith::kernels {
namespace {

struct PartOfRow {
  Value log_sum_exp;
  Value values;  // A pointer.
};

// One query's row of every tensor. A row beyond the last has only empty parts.
class MergedRow {
 public:
  MergedRow(const Builder& b, const Specialization& given, const Value& row)
      : b_(b), spec_(given.as<MergeSpec>()) {
    const auto declare = [&](const char* name, int rank, bool has_vectors) {
      if (!given.has(name)) return;
      TensorFormat format{given.dtype(name), rank, std::nullopt};
      if (has_vectors) format = {format.element, rank, -1, spec_.vector * byte_size(format.element)};
      tensors_[name] = b.tensor_param(name, format);
    };
    declare("partial_o", 5, true);
    declare("partial_lse", 4, false);
    declare("other_o", 4, true);
    declare("other_lse", 3, false);
    declare("sinks", 1, false);
    declare("o", 4, true);
    declare("log_sum_exp", 3, false);
    const std::vector<Value>& extents = tensors_.at("o").extents;
    const Value heads = cast(extents[1], u32), queries = cast(extents[2], u32),
                outer = cast(row, u32) / queries;
    index_ = {outer / heads, outer % heads, cast(row, u32) % queries};
    exists_ = index_[0] < extents[0];
  }

  [[nodiscard]] const Value& exists() const { return exists_; }

  [[nodiscard]] Value in(const std::string& name, int first_axis = 0) const {
    const TensorParam& tensor = tensors_.at(name);
    Value pointer = tensor.data;
    for (int axis = 0; axis < 3; ++axis) pointer = pointer + index_[axis] * tensor.strides[first_axis + axis];
    return pointer;
  }

  [[nodiscard]] Value sink() const {
    if (!tensors_.contains("sinks")) return b_.constant(f32, -INFINITY);
    const TensorParam& sinks = tensors_.at("sinks");
    return logit(exists_, sinks.data + index_[1] * sinks.strides[0]);
  }

  // A group's loads are in flight together. The other part joins the first, so there is always one.
  void for_each_group(const std::function<void(const std::vector<PartOfRow>&)>& body) const {
    const TensorParam &o = tensors_.at("partial_o"), &lse = tensors_.at("partial_lse");
    const Value parts = cast(o.extents[0], i32);
    const auto group_from = [&](const Value& first) {
      std::vector<PartOfRow> group;
      for (int ahead = 0; ahead < spec_.parts_in_flight; ++ahead) {
        const Value part = first + ahead;
        group.push_back({logit(exists_ && part < parts, in("partial_lse", 1) + part * lse.strides[0]),
                         in("partial_o", 1) + part * o.strides[0]});
      }
      return group;
    };
    std::vector<PartOfRow> first_group = group_from(b_.constant(i32, 0));
    if (tensors_.contains("other_o"))
      first_group.insert(first_group.begin(), {logit(exists_, in("other_lse")), in("other_o")});
    body(first_group);
    b_.for_range(spec_.parts_in_flight, parts, spec_.parts_in_flight,
                 [&](const Value& first) { body(group_from(first)); });
  }

 private:
  [[nodiscard]] Value logit(const Value& is_there, const Value& pointer) const {
    return select(is_there, cast(b_.load_if(is_there, pointer), f32), -INFINITY);
  }

  const Builder& b_;
  MergeSpec spec_;
  std::map<std::string, TensorParam> tensors_;
  std::vector<Value> index_;  // The batch, the head and the query.
  Value exists_;
};

}  // namespace

std::vector<BundleVariant> build_merge_attention(const Target& target, const Specialization& given,
                                                 const Settings& configuration) {
  const auto& spec = given.as<MergeSpec>();
  const int threads = configuration.get<int>("threads");
  const int threads_per_row =
      std::min(threads, static_cast<int>(std::bit_ceil(static_cast<unsigned>(spec.value_dim / spec.vector))));
  const int rows_per_block = threads / threads_per_row;
  const Builder b("merge_attention", target, {.threads = threads});
  const MergedRow row(b, given, b.block_id() * rows_per_block + b.thread_id() / threads_per_row);
  const Value first_column = b.thread_id() % threads_per_row * spec.vector;
  follow_previous_kernel(b);

  const Value sink = row.sink();
  Var largest = b.var(sink);
  row.for_each_group([&](const std::vector<PartOfRow>& group) {
    for (const PartOfRow& part : group) largest = max(largest, part.log_sum_exp);
  });
  const Value shift = select(largest == -INFINITY, 0, largest);

  // A row of no elements still has a log-sum-exp, so there is always one round.
  Var total = b.var(b.constant(f32, 0));
  b.for_range(first_column, std::max<std::int64_t>(spec.value_dim, 1), threads_per_row * spec.vector,
              [&](const Value& column) {
                const Value is_inside = row.exists() && column < spec.value_dim;
                Var sum = b.var(b.constant(vector_of(f32, spec.vector), 0));
                total = exp(sink - shift);
                row.for_each_group([&](const std::vector<PartOfRow>& group) {
                  std::vector<Value> loaded;
                  loaded.reserve(group.size());
                  for (const PartOfRow& part : group)
                    loaded.push_back(b.load_if(is_inside && part.log_sum_exp > -INFINITY,
                                               part.values + column, spec.vector));
                  for (std::size_t i = 0; i < group.size(); ++i) {
                    const Value weight = exp(group[i].log_sum_exp - shift);
                    total += weight;
                    sum = fma(cast(loaded[i], f32), weight, sum);
                  }
                });
                const Value inverse = select(total == 0, 0, 1 / total.value());
                b.store_if(is_inside, row.in("o") + column, cast(sum * inverse, given.dtype("o")));
              });
  if (given.has("log_sum_exp")) {
    b.barrier();  // It may replace a part's, which all the row's threads read.
    b.store_if(row.exists() && first_column == 0, row.in("log_sum_exp"), shift + log(total));
  }
  return {{.name = "usual", .launches = {{b.finish(), {fmt::format("ceil_div(rows, {})", rows_per_block)}}}}};
}

}  // namespace wavesmith::kernels
