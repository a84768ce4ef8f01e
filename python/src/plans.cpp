#include "plans.hpp"

#include <array>
#include <list>
#include <map>
#include <numeric>

#include "wavesmith/kernels/tuning.hpp"

namespace wavesmith::python {
namespace {

constexpr std::size_t most_plans = 256;  // Of each kind.
constexpr std::size_t most_shapes = 4096;
// A larger workspace comes from the framework's allocator at each call, so that idle plans hold little
// memory.
constexpr std::int64_t most_kept_workspace_bytes = 8 << 20;

using Key = std::array<std::int64_t, 12>;

// What is known of a product's exact sizes.
struct Served {
  Key plan;
  bool has_small_workspace = false;  // Then the plan keeps it, and need not be asked for its size.
};

std::size_t plans_made = 0;

// Forgets what was used longest ago. The GIL guards it.
template <typename Held>
class RecentlyUsed {
 public:
  explicit RecentlyUsed(std::size_t capacity) : capacity_(capacity) {}

  void replace(const Key& key, const Held& held) {
    if (const auto found = entries_.find(key); found != entries_.end()) found->second.held = held;
  }

  // `make` runs without the GIL. What a graph records is kept for ever, as nobody tells us when the graph
  // goes.
  template <typename Make>
  Held get(const Key& key, bool is_captured, const Make& make) {
    auto found = entries_.find(key);
    if (found == entries_.end()) {
      Held made = [&] {
        const GilReleased released;
        return make();
      }();
      // Freeing a plan waits for the device, which a capture forbids.
      while (!is_captured && ages_.size() >= capacity_) {
        entries_.erase(ages_.front());
        ages_.pop_front();
      }
      bool is_new = false;  // Another thread may have made one meanwhile.
      std::tie(found, is_new) = entries_.try_emplace(key, Entry{std::move(made)});
      if (is_new) found->second.age = ages_.insert(ages_.end(), key);
      if (is_new && !std::same_as<Held, Served>) ++plans_made;
    }
    Entry& entry = found->second;
    if (entry.age && is_captured) {
      ages_.erase(*entry.age);
      entry.age.reset();
    }
    if (entry.age) ages_.splice(ages_.end(), ages_, *entry.age);
    return entry.held;
  }

 private:
  struct Entry {
    Held held;
    std::optional<std::list<Key>::iterator> age = {};
  };

  std::size_t capacity_;
  std::map<Key, Entry> entries_;
  std::list<Key> ages_;
};

// Never destroyed, because at exit the drivers may go first.
template <typename Held>
RecentlyUsed<Held>& kept() {
  static auto& cache = *new RecentlyUsed<Held>(std::same_as<Held, Served> ? most_shapes : most_plans);
  return cache;
}

// What is kept holds its device, so the address is not reused meanwhile.
std::int64_t device_key(const ArrayCall& call) { return std::bit_cast<std::int64_t>(&call.device().info()); }

std::int64_t type_key(std::optional<Scalar> element) { return element ? static_cast<int>(*element) : -1; }

std::int64_t format_key(const TensorFormat& format) {
  std::int64_t key = format.max_pitch.value_or(0);
  for (const int byte : {static_cast<int>(format.element), format.contiguous_axis.value_or(format.rank),
                         format.alignment, format.extent_multiple})
    key = key << 8 | byte;
  return key;
}

std::int64_t power_of_two_from(std::int64_t size) {
  return static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(size)));
}

// Sizes only guide a plan's configuration, so neighbours share one: powers of two up to 128, then four sizes
// to each doubling. The plan is made for the rounded size, so that results do not depend on what ran before.
std::int64_t rounded_size(std::int64_t size) {
  if (size <= 128) return power_of_two_from(size);
  const std::int64_t step = power_of_two_from(size) / 8;
  return size > 1 << 30 ? size : ceil_div(size, step) * step;
}

Key gemm_key(const ArrayCall& call, const GemmSpec& spec) {
  return {spec.m,
          spec.n,
          spec.k,
          spec.batches,
          device_key(call),
          format_key(spec.a),
          format_key(spec.b),
          format_key(spec.c),
          type_key(spec.bias),
          spec.inputs.empty() ? -1 : format_key(spec.inputs[0])};
}

bool is_tuned(const Device& device, const GemmSpec& spec) {
  try {
    return TuningFile().find(device, spec).has_value();
  } catch (const Error&) {
    return false;  // The plan warns of the damaged file.
  }
}

// The key of the plan that serves these very sizes.
Key serving_key(const ArrayCall& call, GemmSpec spec) {
  if (is_tuned(call.device(), spec)) return gemm_key(call, spec);
  spec.m = rounded_size(std::max<std::int64_t>(spec.m, 8));
  spec.batches = rounded_size(spec.batches);
  // Weights keep their sizes, which are nearly always such multiples.
  for (std::int64_t* size : {&spec.n, &spec.k}) {
    if (*size % 128 != 0) *size = rounded_size(*size);
  }
  return gemm_key(call, spec);
}

// A plan's own workspace is one for each stream, and graphs that were captured on one stream may run at once.
Buffer workspace_for(ArrayCall& call, std::int64_t bytes, bool is_captured) {
  return bytes > (is_captured ? 0 : most_kept_workspace_bytes) ? call.borrow_workspace(bytes) : Buffer();
}

template <typename Plan, typename Arguments>
void run_plan(const ArrayCall& call, const Plan& plan, const Arguments& arguments) {
  const GilReleased released;
  plan.run(arguments, call.stream());
}

}  // namespace

void run_gemm(ArrayCall& call, GemmArguments& arguments) {
  GemmSpec spec = GemmSpec::of(arguments, arguments.inputs.empty() ? Epilogue() : Epilogue::residual());
  const bool is_captured = call.is_capturing();
  const Key exact = gemm_key(call, spec);
  const Served served = kept<Served>().get(exact, false, [&] { return Served{serving_key(call, spec)}; });
  const Key& key = served.plan;
  const GemmPlan plan = kept<GemmPlan>().get(key, is_captured, [&] {
    std::tie(spec.m, spec.n, spec.k, spec.batches) = std::tuple(key[0], key[1], key[2], key[3]);
    return GemmPlan(call.device(), spec);
  });
  if (is_captured || !served.has_small_workspace) {
    const std::int64_t bytes = plan.workspace_bytes(arguments);
    arguments.workspace = workspace_for(call, bytes, is_captured);
    kept<Served>().replace(exact, {key, bytes <= most_kept_workspace_bytes});
  }
  run_plan(call, plan, arguments);
}

void run_attention(ArrayCall& call, AttentionArguments& arguments, Causal causal) {
  AttentionSpec spec = AttentionSpec::of(arguments);
  if (arguments.q.is_empty()) return;
  spec.queries = std::min<std::int64_t>(power_of_two_from(std::max<std::int64_t>(spec.queries, 64)), 1 << 20);
  const bool is_captured = call.is_capturing();
  const Key key = {device_key(call), type_key(spec.element), spec.head_size,      spec.queries,
                   spec.alignment,   spec.near_rows,         spec.positive_scale, static_cast<int>(causal)};
  const AttentionPlan plan = kept<AttentionPlan>().get(
      key, is_captured, [&] { return AttentionPlan(call.device(), spec, {.causal = causal}); });
  arguments.workspace = workspace_for(call, plan.workspace_bytes(arguments), is_captured);
  run_plan(call, plan, arguments);
}

void run_decode(ArrayCall& call, PagedDecodeArguments& arguments) {
  const PagedDecodeSpec spec = PagedDecodeSpec::of(arguments);
  const bool is_captured = call.is_capturing();
  const Key key = {device_key(call),     type_key(spec.element), type_key(spec.cache_element),
                   spec.head_size,       spec.page_size,         spec.group,
                   spec.query_alignment, spec.cache_alignment};
  const PagedDecodePlan plan =
      kept<PagedDecodePlan>().get(key, is_captured, [&] { return PagedDecodePlan(call.device(), spec); });
  arguments.workspace = workspace_for(call, plan.workspace_bytes(arguments), is_captured);
  run_plan(call, plan, arguments);
}

void run_rms_norm(ArrayCall& call, const NormArguments& arguments) {
  const NormSpec spec = NormSpec::of(Norm::rms, arguments);
  if (arguments.x.is_empty()) return;
  const Key key = {device_key(call), spec.columns, type_key(spec.element), spec.vector,
                   type_key(spec.weight)};
  run_plan(call,
           kept<NormPlan>().get(key, call.is_capturing(), [&] { return NormPlan(call.device(), spec); }),
           arguments);
}

Buffer counting_buffer(ArrayCall& call) {
  return kept<Buffer>().get({device_key(call)}, call.is_capturing(), [&] {
    std::vector<std::int32_t> numbers(counting_numbers);
    std::iota(numbers.begin(), numbers.end(), 0);
    return call.device().upload(numbers);
  });
}

void bind_plans(nb::module_& m) {
  m.def("_plans_made", [] { return plans_made; });
}

}  // namespace wavesmith::python
