// Times many GEMM configurations beside the cost model's estimates, as data for gemm_fit.
//
// Each line of stdin is a job: M N K KIND COUNT [OPTIONS]. KIND is bf16, e4m3, e4m3-fast, swiglu, or for bf16
// in uneven groups such as groups-64. OPTIONS are as GemmOptions::parse reads them. The output is CSV. For
// bf16, a row without options has the times of the vendor's library. Each is timed back to back, and apart:
// with a small kernel after each launch that overlaps with nothing, and whose own time is taken off.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <iostream>
#include <map>
#include <random>
#include <set>
#include <sstream>
#include <thread>

#include <fmt/core.h>

#include "sweep_spec.hpp"
#include "wavesmith/runtime/vendor_blas.hpp"
#include "wavesmith/wavesmith.hpp"

namespace ws = wavesmith;

namespace {

struct Job {
  std::string kind;
  ws::GemmSpec spec;
  std::vector<ws::GemmCandidate> candidates;
};

// The model's best few, and then those that would be best if it misjudged tiles, clusters or kinds of kernel.
std::vector<ws::GemmCandidate> sample(std::vector<ws::GemmCandidate> ranked, std::size_t count,
                                      unsigned seed) {
  std::mt19937 random(seed);
  std::vector<ws::GemmCandidate> picked;
  while (picked.size() < count && !ranked.empty()) {
    std::map<std::tuple<char, int, int>, double> errors;
    const auto error = [&](char aspect, int first, int second) {
      const auto [entry, is_new] = errors.try_emplace({aspect, first, second});
      if (is_new) entry->second = std::lognormal_distribution(0.0, 0.06)(random);
      return entry->second;
    };
    const auto misjudged = [&](const ws::GemmCandidate& candidate) {
      const ws::GemmOptions& x = candidate.options;
      return candidate.seconds * error('t', x.tile_m, x.tile_n) * error('c', x.cluster_m, x.cluster_n) *
             error('f', static_cast<int>(x.fix_up), 0) * error('k', x.tile_k, x.ping_pong.value_or(false));
    };
    const auto next =
        5 * picked.size() < count ? ranked.begin() : std::ranges::min_element(ranked, {}, misjudged);
    picked.push_back(*next);
    ranked.erase(next);
  }
  return picked;
}

Job read_job(const ws::Device& device, const std::string& line) {
  std::istringstream words(line);
  std::int64_t m = 0, n = 0, k = 0;
  std::size_t count = 0;
  Job job;
  if (!(words >> m >> n >> k >> job.kind >> count) || count == 0)
    throw ws::Error("a job is M N K KIND COUNT [OPTIONS], not: " + line);
  std::string options;
  std::getline(words, options);
  job.spec = sweep_spec(m, n, k, job.kind);
  std::vector<ws::GemmCandidate> ranked =
      ws::rank_gemm(device.target(), job.spec, ws::GemmOptions::parse(options), device.compute_units(),
                    device.memory_bandwidth())
          .candidates;
  const double limit = 1.5 * ranked.front().seconds;
  std::erase_if(ranked, [&](const ws::GemmCandidate& candidate) { return candidate.seconds > limit; });
  job.candidates = sample(std::move(ranked), count, m + n + k);
  return job;
}

void in_parallel(std::size_t count, const std::function<void(std::size_t)>& work) {
  std::atomic<std::size_t> next = 0;
  std::vector<std::jthread> threads(std::max(std::thread::hardware_concurrency(), 3U) - 2);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (std::size_t i = next++; i < count; i = next++) {
        try {
          work(i);
        } catch (const ws::Error& error) {
          fmt::print(stderr, "{}\n", error.what());
        }
      }
    });
  }
}

// Each row goes to a group, whose popularities are drawn from an exponential distribution.
std::vector<int> uneven_sizes(const ws::GemmSpec& spec, std::mt19937& random) {
  std::vector<double> popularities(spec.batches);
  for (double& popularity : popularities) popularity = std::exponential_distribution()(random);
  std::discrete_distribution group(popularities.begin(), popularities.end());
  std::vector<int> sizes(spec.batches);
  for (std::int64_t row = 0; row < spec.m; ++row) ++sizes[group(random)];
  return sizes;
}

// Enough to pass through 200 MB, so that L2 holds none of them. Groups have other sizes in each of at least
// three, as they do at each step of a model.
std::vector<ws::GemmArguments> input_sets(const ws::Device& device, const ws::GemmSpec& spec) {
  const std::int64_t a_size = ws::ceil_div(spec.m * spec.k, 256) * 256;
  const std::int64_t size = a_size + ws::ceil_div(spec.batches * spec.n * spec.k, 256) * 256;
  const std::int64_t count = std::clamp<std::int64_t>(
      ws::ceil_div(200 << 20, size * ws::byte_size(spec.a.element)), spec.grouped ? 3 : 1, 256);
  const ws::Buffer memory = ws::RandomFill(device, spec.a.element).make(count * size, 0);
  const std::int64_t n = spec.epilogue.gated ? spec.n / 2 : spec.n;
  const ws::Tensor c = ws::Tensor::dense(device.allocate(ws::bf16, spec.m * n), {spec.m, n});
  std::vector<std::int64_t> weights = {spec.n, spec.k};
  if (spec.grouped) weights.insert(weights.begin(), spec.batches);
  std::mt19937 random(spec.m);
  std::vector<ws::GemmArguments> sets;
  for (std::int64_t i = 0; i < count; ++i) {
    sets.push_back({ws::Tensor::dense(memory.slice(i * size, a_size), {spec.m, spec.k}),
                    ws::Tensor::dense(memory.slice(i * size + a_size, size - a_size), weights).transposed(),
                    c});
    if (spec.grouped) sets.back().group_sizes = device.upload(uneven_sizes(spec, random));
  }
  return sets;
}

struct Times {
  double back_to_back = HUGE_VAL;  // In microseconds.
  double apart = HUGE_VAL;
};

class Stopwatch {
 public:
  explicit Stopwatch(const ws::Device& device)
      : stream(device.create_stream()),
        counts_(device.allocate(ws::i32, threads)),
        small_(device.load(small_kernel(device))) {
    small_alone_ = microseconds_of(1000, [&](std::size_t) { launch_small(); });
  }

  [[nodiscard]] Times time(const std::function<void(const ws::GemmArguments&)>& multiply,
                           const std::vector<ws::GemmArguments>& sets, double expected_seconds) const {
    const auto launches = std::max(sets.size(), static_cast<std::size_t>(4e-4 / expected_seconds) + 1);
    const auto product = [&](std::size_t launch) { multiply(sets[launch % sets.size()]); };
    const auto both = [&](std::size_t launch) {
      product(launch);
      launch_small();
    };
    return {microseconds_of(launches, product), microseconds_of(launches, both) - small_alone_};
  }

  ws::Stream stream;

 private:
  static constexpr int threads = 128;

  static ws::Kernel small_kernel(const ws::Device& device) {
    const ws::Builder b("small", device.target(), {.threads = threads});
    const ws::Value own = b.param("counts", ws::pointer_to(ws::i32)) + b.thread_id();
    b.store(own, b.load(own) + 1);
    return b.finish();
  }

  void launch_small() const { small_.launch({.blocks = 1, .stream = stream}, counts_); }

  // Shorter graphs and pauses than `wavesmith bench` takes. The first replay hides the launch of the second.
  [[nodiscard]] double microseconds_of(std::size_t launches,
                                       const std::function<void(std::size_t)>& enqueue) const {
    const ws::Graph graph = stream.capture([&] {
      for (std::size_t launch = 0; launch < launches; ++launch) enqueue(launch);
    });
    stream.launch(graph);
    const double seconds = stream.time([&] { stream.launch(graph); });
    std::this_thread::sleep_for(std::chrono::duration<double>(3 * seconds));
    return seconds / static_cast<double>(launches) * 1e6;
  }

  ws::Buffer counts_;
  ws::Program small_;
  double small_alone_ = 0;
};

// A plan takes any sizes, so jobs share them.
using Plans = std::map<std::string, std::optional<ws::GemmPlan>>;

std::string plan_name(const Job& job, const ws::GemmOptions& options) {
  ws::GemmSpec any_size = job.spec;
  any_size.m = any_size.n = any_size.k = any_size.batches = 0;
  return ws::specialization_of(any_size).to_string() + " " + options.to_string();
}

void time_job(const ws::Device& device, const Stopwatch& watch, const ws::VendorBlas& vendor, const Job& job,
              Plans& plans) {
  std::vector<ws::GemmOptions> missing;
  for (const ws::GemmCandidate& candidate : job.candidates) {
    if (plans.try_emplace(plan_name(job, candidate.options)).second) missing.push_back(candidate.options);
  }
  in_parallel(missing.size(), [&](std::size_t i) {
    plans.at(plan_name(job, missing[i])).emplace(device, job.spec, missing[i]);
  });
  const std::vector<ws::GemmArguments> sets = input_sets(device, job.spec);
  device.synchronize();
  const double expected = job.candidates.front().seconds;
  const auto print = [&](const std::string& options, const std::string& estimate, const Times& times) {
    fmt::print("{},{},{},{},{},{},{:.2f},{:.2f},{:.0f}\n", job.spec.m, job.spec.n, job.spec.k, job.kind,
               options, estimate, times.back_to_back, times.apart, device.memory_bandwidth() / 1e9);
  };
  for (const ws::GemmCandidate& candidate : job.candidates) {
    const std::optional<ws::GemmPlan>& plan = plans.at(plan_name(job, candidate.options));
    if (!plan) continue;
    const auto multiply = [&](const ws::GemmArguments& set) { plan->run(set, watch.stream); };
    print(candidate.options.to_string(), fmt::format("{:.2f}", candidate.seconds * 1e6),
          watch.time(multiply, sets, expected));
  }
  if (job.kind == "bf16") {
    Times fastest;
    for (const ws::VendorBlas::Gemm& gemm : vendor.gemm_candidates(sets[0].a, sets[0].b, sets[0].c)) {
      const auto multiply = [&](const ws::GemmArguments& set) {
        gemm(set.a.buffer, set.b.buffer, set.c.buffer);
      };
      multiply(sets.front());  // A first launch may allocate.
      const Times times = watch.time(multiply, sets, expected);
      fastest = {std::min(fastest.back_to_back, times.back_to_back), std::min(fastest.apart, times.apart)};
    }
    print("", "", fastest);
  }
  std::fflush(stdout);
}

}  // namespace

int main() try {
  const auto device = ws::Device::open("cuda");
  std::vector<std::string> lines;
  for (std::string line; std::getline(std::cin, line);) lines.push_back(line);
  std::vector<Job> jobs(lines.size());
  in_parallel(jobs.size(), [&](std::size_t i) { jobs[i] = read_job(device, lines[i]); });
  if (std::ranges::any_of(jobs, [](const Job& job) { return job.candidates.empty(); })) return 1;

  // Compiling on all cores first is faster than compiling each job's few kernels in turn.
  std::set<std::string> names;
  std::vector<std::pair<const Job*, ws::GemmOptions>> kernels;
  for (const Job& job : jobs) {
    for (const ws::GemmCandidate& candidate : job.candidates) {
      if (names.insert(plan_name(job, candidate.options)).second)
        kernels.emplace_back(&job, candidate.options);
    }
  }
  in_parallel(kernels.size(), [&](std::size_t i) {
    static_cast<void>(ws::CompileCache::shared().compile(
        ws::gemm_kernel(device.target(), kernels[i].first->spec, kernels[i].second)));
  });
  const Stopwatch watch(device);
  const ws::VendorBlas vendor(device, watch.stream);
  Plans plans;
  fmt::print("m,n,k,kind,options,estimated_us,back_to_back_us,apart_us,peak_gb_per_second\n");
  for (const Job& job : jobs) time_job(device, watch, vendor, job, plans);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
