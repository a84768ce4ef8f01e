// Two tables. The first knows a call by all that a specialisation could depend on, so a repeated call skips
// the checks and the specialising. The second holds the plans, which many calls share.
#include "wavesmith/operator/plan_cache.hpp"

#include <bit>
#include <map>
#include <mutex>
#include <set>
#include <unordered_map>

#include "operator/access.hpp"
#include "operator/parallel.hpp"
#include "operator/tuning_file.hpp"
#include "runtime/backend.hpp"
#include "support/fail.hpp"
#include "support/fork_safe_mutex.hpp"

namespace wavesmith {
namespace {

constexpr std::size_t most_calls = 8192;
// A larger workspace is asked of the caller at each run, so that idle plans hold little memory.
constexpr std::int64_t most_kept_workspace_bytes = 8 << 20;
// Sizes beyond this are seldom seen, so they are not compiled unasked.
constexpr std::int64_t largest_neighbour = 8192;

// What is kept holds its device, so the address is not used again meanwhile.
std::uintptr_t identity_of(const Device& device) { return std::bit_cast<std::uintptr_t>(&device.info()); }

// The first tensor that starts where this one does. MLA's values are known by lying in its keys.
int first_at_same_address(const Call& call, int index) {
  const std::uint64_t address = call.given_tensor(index)->address();
  for (int other = 0; other < index; ++other) {
    const Tensor* tensor = call.given_tensor(other);
    if (tensor != nullptr && tensor->address() == address) return other;
  }
  return index;
}

std::string call_key(const Device& device, const Call& call) {
  std::string key;
  key.reserve(512);
  const auto append = [&](auto word) { key.append(reinterpret_cast<const char*>(&word), sizeof(word)); };
  const auto append_all = [&](const std::vector<std::int64_t>& words) {
    append(static_cast<std::uint32_t>(words.size()));
    key.append(reinterpret_cast<const char*>(words.data()), words.size() * sizeof(std::int64_t));
  };
  append(identity_of(device));
  append(std::bit_cast<std::uintptr_t>(&call.op()));
  append(detail::tuning_files_written());
  for (int index = 0; index < std::ssize(call.signature().declarations); ++index) {
    if (!detail::OperatorAccess::is_given(call, index)) continue;
    append(static_cast<std::uint8_t>(index));
    const AttributeValue& value = call.attribute(index);
    if (const Tensor* tensor = call.given_tensor(index)) {
      append(static_cast<std::uint8_t>(call.dtype(index)));
      append(static_cast<std::uint8_t>(std::countr_zero(tensor->address() | 128)));
      append(static_cast<std::uint8_t>(first_at_same_address(call, index)));
      append_all(tensor->extents);
      append_all(tensor->strides);
    } else if (const auto* real = std::get_if<double>(&value)) {
      append(*real);
    } else {
      key.append(detail::attribute_text(value)).push_back(' ');
    }
  }
  return key;
}

// Code is recorded for a key and again for the kernels, and must not leave one's plan under another's key.
void require_same_code(const Plan& plan, const std::string& code) {
  if (detail::OperatorAccess::code_of(plan) == code) return;
  fail(
      "the code that was given to \"{}\" recorded something else on a later call, before its kernels were "
      "all "
      "built.\n  Keep the values that it reads unchanged meanwhile, and the same on every thread.",
      plan.specialization().op().name);
}

bool is_capturing(const Device& device, const std::optional<Stream>& stream) {
  if (!stream || stream->native_handle() == nullptr) return false;
  detail::Backend& backend = *detail::RuntimeAccess::backend(device);
  return backend.identify(detail::RuntimeAccess::handle_on(backend, *stream)).is_captured;
}

bool has_code(const Bindings& bindings) {
  return std::ranges::any_of(bindings.signature().declarations, [&](const Declaration& declaration) {
    return declaration.kind == Declaration::Kind::code && bindings.has(declaration.name);
  });
}

std::int64_t varying_size(const Specialization& spec) {
  return spec.fields().get<std::int64_t>(spec.op().guides.front());
}

// A plan that may have to be made.
struct Wanted {
  // A specialisation that has been tuned, or is given a configuration, gets a plan of its own.
  static Wanted serving(const Device& device, const Specialization& spec, const Settings& pinned) {
    if (!spec.op().shared_plan || !pinned.empty() || detail::stored_winner(device, spec))
      return {device, spec, pinned};
    return {device, spec.op().shared_plan(spec, varying_size(spec))};
  }

  Wanted(Device on, Specialization made_for, const Settings& pinned = {})
      : device(std::move(on)), spec(std::move(made_for)), is_pinned(!pinned.empty()) {
    configuration = is_pinned ? pinned : detail::stored_winner(device, spec).value_or(Settings());
    code = detail::traced_code(spec, device.target());
    key = fmt::format("{} {} {} with {}{}", identity_of(device), static_cast<const void*>(&spec.op()),
                      spec.to_string(), configuration.to_string(), code);
  }

  // Those for the same problem at each size up to `largest`, in rising order.
  [[nodiscard]] std::vector<Wanted> family(std::int64_t largest) const {
    if (!spec.op().shared_plan) return {*this};
    constexpr std::size_t most_members = 1024;
    std::vector<Wanted> members;
    for (std::int64_t size = 1; size <= largest; ++size) {
      Wanted member(device, spec.op().shared_plan(spec, size));
      // A plan that serves beyond its own size leaves no way to tell how far, so the steps then double.
      const bool is_repeated = !members.empty() && members.back().key == member.key;
      size = std::min(
          std::max(is_repeated ? size + std::max<std::int64_t>(std::min(size, largest - size) - 1, 0) : size,
                   varying_size(member.spec)),
          largest);
      if (!is_repeated) members.push_back(std::move(member));
      if (size == largest) break;
      if (members.size() == most_members)
        fail("\"{}\" has more than {} plans for the sizes up to {}.", spec.op().name, most_members, largest);
    }
    return members;
  }

  Device device;
  Specialization spec;
  bool is_pinned;
  Settings configuration;
  std::string code;
  std::string key;
};

}  // namespace

class PlanCache::State {
 public:
  struct Kept {
    Plan plan;
    std::uint64_t last_used = 0;
    bool stays = false;
  };

  struct Found {
    std::shared_ptr<Kept> kept;
    std::int64_t workspace_bytes = 0;
  };

  explicit State(const PlanCacheOptions& options) : options_(options) {
    if (options.capacity < 1 || options.plans_at_once < 0)
      fail("a plan cache holds at least one plan, and cannot compile fewer than 0 at once.");
  }

  Found find(const Device& device, const Call& call, const Settings& pinned, bool is_captured) {
    const std::string code = detail::traced_code(call, device.target());
    std::string key = call_key(device, call);
    key += code;
    if (!pinned.empty()) key += "\nwith " + pinned.to_string();
    Found found = locked([&] {
      const auto known = calls_.find(key);
      return known != calls_.end() ? use(known->second, is_captured) : Found();
    });
    if (found.kept) return found;

    found.kept = find_or_make(Wanted::serving(device, specialize(call), pinned), is_captured);
    require_same_code(found.kept->plan, code);
    found.workspace_bytes = found.kept->plan.workspace_bytes(call);
    // Freeing a plan waits for the device, which a capture forbids and which must not hold up other threads.
    std::vector<std::shared_ptr<Kept>> dropped;
    return locked([&] {
      use(found, is_captured);
      if (!is_captured) drop_oldest(dropped);
      if (calls_.size() >= most_calls || !dropped.empty()) calls_.clear();
      return calls_[std::move(key)] = found;
    });
  }

  std::shared_ptr<Kept> find_or_make(const Wanted& wanted, bool is_captured) {
    if (std::shared_ptr<Kept> kept = kept_for(wanted)) return kept;
    locked([&] { ++counts_.waits; });
    std::vector<Wanted> batch = {wanted};
    if (!is_captured && !wanted.is_pinned) add_neighbours(batch);
    if (batch.size() == 1) return make(wanted);
    std::shared_ptr<Kept> own;
    detail::for_each_in_parallel(static_cast<int>(batch.size()), [&](int index) {
      try {
        std::shared_ptr<Kept> made = make(batch[index]);
        if (index == 0) own = std::move(made);
      } catch (const Error&) {
        if (index == 0) throw;  // A neighbour's error is told if that one is ever wanted.
      }
    });
    return own;
  }

  int compile_ahead(const std::function<void()>& work, std::int64_t largest_size, const Progress& progress) {
    const std::uint64_t start = locked([&] { return ++clock_; });
    work();
    std::vector<Plan> used;
    locked([&] {
      for (const auto& [key, kept] : plans_) {
        if (kept->last_used < start) continue;
        kept->stays = true;
        used.push_back(kept->plan);
      }
    });
    std::vector<Wanted> missing;
    std::set<std::string> seen;
    for (const Plan& plan : used) {
      for (Wanted& member : Wanted(plan.device(), plan.specialization()).family(largest_size)) {
        require_same_code(plan, member.code);
        if (const std::shared_ptr<Kept> kept = kept_for(member)) {
          locked([&] { kept->stays = true; });
        } else if (seen.insert(member.key).second) {
          missing.push_back(std::move(member));
        }
      }
    }
    const auto total = static_cast<int>(missing.size());
    const auto tell = [&](int done) {
      if (progress) progress(done, total);
    };
    tell(0);
    detail::for_each_in_parallel(total, [&](int index) { make(missing[index], true); }, tell);
    return total;
  }

  void note_use(Kept& kept) {
    locked([&] { kept.last_used = ++clock_; });
  }

  Counts counts() {
    return locked([&] { return counts_; });
  }

 private:
  template <typename Work>
  std::invoke_result_t<Work> locked(const Work& work) {
    const ForkDelay delay;
    const std::lock_guard lock(mutex_);
    return work();
  }

  // Nobody tells us when a graph goes, so what it has recorded stays for good.
  Found use(const Found& found, bool is_captured) {
    found.kept->last_used = ++clock_;
    if (is_captured && !std::exchange(found.kept->stays, true)) recorded_.push_back(found.kept);
    return found;
  }

  std::shared_ptr<Kept> kept_for(const Wanted& wanted) {
    return locked([&] {
      const auto found = plans_.find(wanted.key);
      return found != plans_.end() ? found->second : nullptr;
    });
  }

  // If another thread has made the same meanwhile, that one is kept.
  std::shared_ptr<Kept> make(const Wanted& wanted, bool stays = false) {
    const auto made = std::make_shared<Kept>(Kept{Plan(wanted.device, wanted.spec, wanted.configuration)});
    require_same_code(made->plan, wanted.code);
    return locked([&] {
      ++counts_.plans_made;
      const std::shared_ptr<Kept>& kept = plans_.try_emplace(wanted.key, made).first->second;
      kept->stays = kept->stays || stays;
      return kept;
    });
  }

  // A second size shows that the size varies. Idle cores then compile the next ones in the same wait.
  void add_neighbours(std::vector<Wanted>& batch) {
    const Wanted first = batch.front();
    std::size_t count = options_.plans_at_once;
    // Some neighbours have the same kernel, so there are more of them than cores.
    if (count == 0)
      count = first.device.is_simulated() ? 1 : std::clamp(detail::usable_cores() * 5 / 4, 4, 20);
    if (count == 1 || !first.spec.op().shared_plan || has_code(first.spec)) return;
    std::vector<Wanted> family = first.family(largest_neighbour);
    if (std::erase_if(family, [&](const Wanted& member) { return kept_for(member) != nullptr; }) == 0) return;
    std::erase_if(family, [&](const Wanted& member) { return member.key == first.key; });
    const auto is_larger = [&](const Wanted& member) {
      return varying_size(member.spec) > varying_size(first.spec);
    };
    std::ranges::rotate(family, std::ranges::find_if(family, is_larger));
    family.erase(family.begin() + static_cast<std::ptrdiff_t>(std::min(family.size(), count - 1)),
                 family.end());
    std::ranges::move(family, std::back_inserter(batch));
  }

  void drop_oldest(std::vector<std::shared_ptr<Kept>>& dropped) {
    if (std::ssize(plans_) <= options_.capacity) return;
    std::multimap<std::uint64_t, std::string> by_age;
    for (const auto& [key, kept] : plans_) {
      if (!kept->stays) by_age.emplace(kept->last_used, key);
    }
    for (; std::ssize(by_age) > options_.capacity; by_age.erase(by_age.begin()))
      dropped.push_back(std::move(plans_.extract(by_age.begin()->second).mapped()));
  }

  PlanCacheOptions options_;
  std::mutex mutex_;
  std::unordered_map<std::string, Found> calls_;
  std::unordered_map<std::string, std::shared_ptr<Kept>> plans_;
  std::vector<std::shared_ptr<Kept>> recorded_;
  std::uint64_t clock_ = 0;
  Counts counts_;
};

PlanCache::PlanCache(const PlanCacheOptions& options) : state_(std::make_shared<State>(options)) {}

const PlanCache& PlanCache::shared() {
  static const PlanCache& cache = *new PlanCache();
  return cache;
}

void PlanCache::run(const Device& device, const Call& call, const CachedRunOptions& options) const {
  const bool is_captured = is_capturing(device, options.stream);
  const auto [kept, bytes] = state_->find(device, call, options.pinned, is_captured);
  BundleRunOptions run_options{options.stream};
  if (options.allocate_workspace && bytes > (is_captured ? 0 : most_kept_workspace_bytes))
    run_options.workspace = options.allocate_workspace(bytes);
  detail::OperatorAccess::run_unchecked(kept->plan, call, run_options);
}

Plan PlanCache::plan_for(const Device& device, const Call& call, const Settings& pinned) const {
  const std::shared_ptr<State::Kept> kept =
      state_->find_or_make(Wanted::serving(device, specialize(call), pinned), false);
  state_->note_use(*kept);
  return kept->plan;
}

int PlanCache::compile_ahead(const std::function<void()>& work, std::int64_t largest_size,
                             const Progress& progress) const {
  if (largest_size < 1) fail("the largest size to compile for is at least 1, not {}.", largest_size);
  return state_->compile_ahead(work, largest_size, progress);
}

PlanCache::Counts PlanCache::counts() const { return state_->counts(); }

}  // namespace wavesmith
