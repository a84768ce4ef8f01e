// The kernels of `pack_weights`. With act-order, a first one sorts the inputs by their groups. In the main
// one, a thread moves one run of 32 weights of one row, and that run's scale if it begins a group.
#include "kernels/pack_weights/checkpoint.hpp"
#include "wavesmith/builder/math.hpp"
#include "wavesmith/builder/wave.hpp"

namespace wavesmith::kernels {
namespace {

constexpr int runs_per_step = PackedLayout::step / PackedLayout::run;

// Kernels that read packed weights use 16-byte accesses, so weights anywhere else would be of no use.
TensorParam packed_param(const Builder& b) {
  return b.tensor_param("packed", {.element = i32, .rank = 2, .alignment = 16});
}

// A stable counting sort, with a wave for each group. `is_full` tells the main kernel whether the group has
// as many inputs as it has positions, since a run of 32 can have only one scale.
Kernel order_kernel(const Target& target, const Checkpoint& checkpoint, const PackedLayout& layout,
                    Scalar index_type) {
  const int lanes = target.wave_size;
  const Builder b("pack_weights_order", target, {.threads = lanes});
  const TensorParam g_idx = b.tensor_param("g_idx", {index_type, 2, std::nullopt});
  const TensorParam packed = packed_param(b);
  const Value is_full = b.param("is_full", pointer_to(i32));
  const Value lane = b.lane_id();
  const Value lanes_below = (b.constant(u64, 1) << cast(lane, u64)) - 1;

  b.for_range(cast(b.block_id(), i64), packed.extents[0] * checkpoint.groups(), cast(b.grid_size(), i64),
              [&](const Value& task) {
                const Value expert = task / checkpoint.groups(), group = task % checkpoint.groups();
                const Value order = packed.data + (expert * packed.strides[0] + layout.order_offset() / 4);
                const Value end = min((group + 1) * checkpoint.group_size, checkpoint.k);
                Var next = b.var(group * checkpoint.group_size);
                b.for_range(b.constant(i64, 0), checkpoint.k, lanes, [&](const Value& first) {
                  const Value input = first + lane, exists = input < checkpoint.k;
                  const Value found =
                      b.load_if(exists, g_idx.data + (expert * g_idx.strides[0] + input * g_idx.strides[1]));
                  const Value is_member = exists && cast(found, i64) == group;
                  const Value members = ballot(is_member);
                  const Value position = next + cast(popcount(members & lanes_below), i64);
                  b.store_if(is_member && position < end, order + position, cast(input, i32));
                  next += cast(popcount(members), i64);
                });
                b.expect(next == end, "\"g_idx\" must put {} inputs in group {}, and it puts {} there.",
                         {end - group * checkpoint.group_size, group, next - group * checkpoint.group_size});
                b.store_if(lane == 0, is_full + task, cast(next == end, i32));
                // The padding after the last group, and what a faulty `g_idx` has left, must name some input.
                const Value padded_end =
                    select(end == checkpoint.k, layout.steps() * PackedLayout::step, end);
                b.for_range(min(next, end) + lane, padded_end, lanes,
                            [&](const Value& position) { b.store(order + position, 0); });
              });
  return b.finish();
}

class PackingKernel {
 public:
  PackingKernel(const Target& target, const Specialization& spec, int threads)
      : checkpoint_(spec),
        layout_(target, checkpoint_.packed, checkpoint_.n, checkpoint_.k),
        b_("pack_weights", target, {.threads = threads}),
        qweight_(b_.tensor_param("qweight", {spec.dtype("qweight"), 3, std::nullopt})),
        scales_(b_.tensor_param("scales", {spec.dtype("scales"), 3, std::nullopt})),
        packed_(packed_param(b_)) {
    if (layout_.format.has_zero_points) qzeros_ = b_.tensor_param("qzeros", {i32, 3, std::nullopt});
    if (layout_.format.has_order) is_full_ = b_.param("is_full", pointer_to(i32));
  }

  // A block takes one step of K at a time, for these many rows.
  [[nodiscard]] int tile_rows() const { return b_.options().threads / runs_per_step; }
  [[nodiscard]] std::int64_t row_tiles() const { return ceil_div(layout_.padded_rows(), tile_rows()); }
  [[nodiscard]] std::int64_t tiles_per_expert() const { return row_tiles() * layout_.steps(); }

  [[nodiscard]] Kernel record() const {
    b_.for_range(cast(b_.block_id(), i64), packed_.extents[0] * tiles_per_expert(), cast(b_.grid_size(), i64),
                 [&](const Value& task) {
                   const Value expert = task / tiles_per_expert(), tile = task % tiles_per_expert();
                   const Run run{expert, tile % row_tiles() * tile_rows() + b_.thread_id() / runs_per_step,
                                 tile / row_tiles() * runs_per_step + b_.thread_id() % runs_per_step};
                   b_.when(tile == 0, [&] { write_tag_and_gaps(expert); });
                   b_.when(run.row < layout_.padded_rows(), [&] {
                     write_codes(run, read_codes(run));
                     b_.when(run.first() % layout_.format.group == 0, [&] { write_scale(run); });
                   });
                 });
    return b_.finish();
  }

 private:
  struct Run {
    [[nodiscard]] Value first() const { return index * PackedLayout::run; }

    Value expert;
    Value row;
    Value index;
  };

  [[nodiscard]] Value packed_bytes(const Value& expert) const {
    return bitcast(packed_.data + expert * packed_.strides[0], pointer_to(u8));
  }

  // The bits of an element of one of the checkpoint's tensors, or 0 unless it `exists`.
  [[nodiscard]] Value read(const TensorParam& tensor, const Value& exists, const Value& expert,
                           const Value& along_n, const Value& along_k) const {
    const int n_axis = checkpoint_.is_n_major() ? 1 : 2;
    const Value offset =
        expert * tensor.strides[0] + along_n * tensor.strides[n_axis] + along_k * tensor.strides[3 - n_axis];
    return cast(bitcast(b_.load_if(exists, tensor.data + offset), unsigned_like(tensor.format.element)), u32);
  }

  [[nodiscard]] static Scalar unsigned_like(Scalar type) {
    if (byte_size(type) == 1) return u8;
    return byte_size(type) == 2 ? u16 : u32;
  }

  // The code of an index along the packed axis. AWQ's words hold the even indices, and then the odd ones.
  [[nodiscard]] Value code_in(const Value& word, const Value& index) const {
    const int per_word = checkpoint_.codes_per_word();
    Value place = cast(index, u32) % per_word;
    if (checkpoint_.format == CheckpointFormat::awq) place = place / 2 + place % 2 * (per_word / 2);
    return word >> (place * checkpoint_.bits) & ((1 << checkpoint_.bits) - 1);
  }

  [[nodiscard]] std::vector<Value> read_codes(const Run& run) const {
    const int per_word = checkpoint_.codes_per_word();
    const Value first = run.first(), has_run = run.row < layout_.n && first < layout_.k;
    const Value order = bitcast(packed_bytes(run.expert) + layout_.order_offset(), pointer_to(i32));
    std::vector<Value> codes;
    Value word;
    for (int i = 0; i < PackedLayout::run; ++i) {
      const bool may_be_past_k = layout_.k % PackedLayout::run != 0 && i >= layout_.k % PackedLayout::run;
      const Value exists = may_be_past_k ? has_run && first + i < layout_.k : has_run;
      const Value input = layout_.format.has_order ? cast(b_.load(order + (first + i)), i64) : first + i;
      if (checkpoint_.format == CheckpointFormat::awq) {
        codes.push_back(code_in(read(qweight_, exists, run.expert, run.row / per_word, input), run.row));
      } else if (layout_.format.has_order) {
        codes.push_back(code_in(read(qweight_, exists, run.expert, run.row, input / per_word), input));
      } else {
        if (i % per_word == 0) word = read(qweight_, exists, run.expert, run.row, input / per_word);
        const Value code = code_in(word, b_.constant(u32, i));
        codes.push_back(may_be_past_k ? select(exists, code, 0) : code);
      }
    }
    return codes;
  }

  void write_codes(const Run& run, const std::vector<Value>& codes) const {
    using L = PackedLayout;
    const int bits = layout_.bits(), runs_per_chunk = 16 / bits;
    const Value to = packed_bytes(run.expert) +
                     (L::codes_offset + run.row / L::group_rows * layout_.row_group_bytes() +
                      run.index / runs_per_chunk * L::chunk_bytes + run.row % L::group_rows * L::row_bytes +
                      run.index % runs_per_chunk * bits);
    for (int quarter = 0; quarter < 4; ++quarter) {
      std::vector<Value> words(bits / 4, b_.constant(u32, 0));
      for (int element = 0; element < 8; ++element) {
        const int bit = layout_.place_of(element) * bits;
        words[bit / 32] = words[bit / 32] | codes[layout_.position_in_run(quarter, element)] << (bit % 32);
      }
      b_.store(bitcast(to + quarter * (L::row_bytes / 4), pointer_to(u32)), concat(words));
    }
  }

  void write_scale(const Run& run) const {
    const Scalar bits_type = unsigned_like(layout_.format.scale);
    const Value exists = run.row < layout_.n && run.first() < layout_.k;
    const Value group = run.first() / checkpoint_.group_size;
    const Value entry = bitcast(
        packed_bytes(run.expert) +
            (layout_.scales_offset() +
             (run.index / runs_per_step * layout_.padded_rows() + run.row) * layout_.step_scale_bytes() +
             run.first() % PackedLayout::step / layout_.format.group * layout_.entry_bytes()),
        pointer_to(bits_type));
    b_.store(entry, cast(read(scales_, exists, run.expert, run.row, group), bits_type));
    if (!qzeros_) return;
    const Value word = read(*qzeros_, exists, run.expert, run.row / checkpoint_.codes_per_word(), group);
    b_.store(entry + 1,
             cast(select(exists, code_in(word + checkpoint_.zero_word_offset(), run.row), 0), bits_type));
  }

  // The gaps are cleared so that equal checkpoints give equal bytes.
  void write_tag_and_gaps(const Value& expert) const {
    const Value words = packed_.data + expert * packed_.strides[0], thread = b_.thread_id();
    const std::array<std::int32_t, 4> tag = layout_.tag();
    Value word = b_.constant(i32, 0);
    for (int i = 0; i < 4; ++i) word = select(thread == i, tag[i], word);
    Var kept = b_.var(word);
    if (layout_.format.has_order) {
      b_.for_range(expert * checkpoint_.groups(), (expert + 1) * checkpoint_.groups(),
                   [&](const Value& group) { kept *= b_.load(is_full_ + group); });
    }
    b_.store_if(thread < PackedLayout::codes_offset / 4, words + thread, kept);
    const std::int64_t scales_end =
        layout_.scales_offset() + layout_.steps() * layout_.padded_rows() * layout_.step_scale_bytes();
    b_.store_if(thread < (layout_.order_offset() - scales_end) / 4, words + scales_end / 4 + thread, 0);
  }

  Checkpoint checkpoint_;
  PackedLayout layout_;
  Builder b_;
  TensorParam qweight_;
  TensorParam scales_;
  TensorParam packed_;
  std::optional<TensorParam> qzeros_;
  Value is_full_;
};

}  // namespace

std::vector<BundleVariant> build_weight_packing(const Target& target, const Specialization& spec,
                                                const Settings& configuration) {
  const Checkpoint checkpoint(spec);
  const PackingKernel packing(target, spec, configuration.get<int>("threads"));
  const Formula blocks = "min(experts * " + std::to_string(packing.tiles_per_expert()) + ", 1048576)";
  BundleVariant variant{.name = "usual", .launches = {{packing.record(), {blocks}}}};
  if (checkpoint.packed.has_order) {
    const PackedLayout layout(target, checkpoint.packed, checkpoint.n, checkpoint.k);
    const Kernel sort = order_kernel(target, checkpoint, layout, spec.dtype("g_idx"));
    variant.launches.insert(variant.launches.begin(), {sort, {"min(experts * groups, 1048576)"}});
    for (BundleLaunch& launch : variant.launches) launch.arguments = {{"is_full", BundleView{}}};
    variant.workspace_bytes = "experts * groups * 4";
  }
  return {variant};
}

}  // namespace wavesmith::kernels
