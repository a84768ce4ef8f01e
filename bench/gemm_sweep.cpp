// Times many GEMM configurations beside the cost model's estimates, as data to fit the model to.
//
// Each line of stdin is a job: M N K KIND COUNT [OPTIONS]. KIND is bf16, e4m3, e4m3-fast or swiglu, and
// OPTIONS are as GemmOptions::parse reads them. Half of the COUNT configurations are the model's best, and
// the others are drawn from all that it expects to take under 1.5 times as long. The output is CSV.
#include <algorithm>
#include <atomic>
#include <iostream>
#include <random>
#include <sstream>
#include <thread>

#include <fmt/core.h>

#include "wavesmith/wavesmith.hpp"

namespace ws = wavesmith;

namespace {

struct Job {
  std::string kind;
  ws::GemmSpec spec;
  std::vector<ws::GemmCandidate> candidates;
};

Job read_job(const ws::Device& device, const std::string& line) {
  std::istringstream words(line);
  std::int64_t m = 0, n = 0, k = 0;
  std::size_t count = 0;
  Job job;
  if (!(words >> m >> n >> k >> job.kind >> count))
    throw ws::Error("a job is M N K KIND COUNT [OPTIONS], not: " + line);
  std::string options;
  std::getline(words, options);
  job.spec = ws::GemmSpec::dense(m, n, k, job.kind.starts_with("e4m3") ? ws::e4m3 : ws::bf16, ws::bf16);
  job.spec.fast_fp8_sums = job.kind == "e4m3-fast";
  if (job.kind == "swiglu") job.spec.epilogue = ws::Epilogue::swiglu();

  std::vector<ws::GemmCandidate>& all = job.candidates;
  all = ws::rank_gemm(device.target(), job.spec, ws::GemmOptions::parse(options), device.compute_units())
            .candidates;
  const double limit = 1.5 * all.front().seconds;
  std::erase_if(all, [&](const ws::GemmCandidate& candidate) { return candidate.seconds > limit; });
  if (all.size() <= count) return job;
  std::shuffle(all.begin() + static_cast<std::ptrdiff_t>((count + 1) / 2), all.end(),
               std::mt19937(m + n + k));
  all.resize(count);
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

// Enough to pass through 200 MB, so that L2 holds none of them.
std::vector<ws::GemmArguments> input_sets(const ws::Device& device, const ws::GemmSpec& spec) {
  const std::int64_t a_size = ws::ceil_div(spec.m * spec.k, 256) * 256;
  const std::int64_t size = a_size + ws::ceil_div(spec.n * spec.k, 256) * 256;
  const std::int64_t count =
      std::min<std::int64_t>(ws::ceil_div(200 << 20, size * ws::byte_size(spec.a.element)), 256);
  const ws::Buffer memory = ws::RandomFill(device, spec.a.element).make(count * size, 0);
  const std::int64_t n = spec.epilogue.gated ? spec.n / 2 : spec.n;
  const ws::Tensor c = ws::Tensor::dense(device.allocate(ws::bf16, spec.m * n), {spec.m, n});
  std::vector<ws::GemmArguments> sets;
  for (std::int64_t i = 0; i < count; ++i) {
    sets.push_back(
        {ws::Tensor::dense(memory.slice(i * size, a_size), {spec.m, spec.k}),
         ws::Tensor::dense(memory.slice(i * size + a_size, size - a_size), {spec.n, spec.k}).transposed(),
         c});
  }
  return sets;
}

// Shorter graphs and pauses than `wavesmith bench` takes, in the same proportion.
void time_job(const ws::Device& device, const ws::Stream& stream, const Job& job) {
  std::vector<std::optional<ws::GemmPlan>> plans(job.candidates.size());
  in_parallel(plans.size(),
              [&](std::size_t i) { plans[i].emplace(device, job.spec, job.candidates[i].options); });
  const std::vector<ws::GemmArguments> sets = input_sets(device, job.spec);
  device.synchronize();
  const auto launches =
      std::max(sets.size(), static_cast<std::size_t>(6e-4 / job.candidates.front().seconds) + 1);
  for (std::size_t i = 0; i < plans.size(); ++i) {
    if (!plans[i]) continue;
    const ws::Graph graph = stream.capture([&] {
      for (std::size_t launch = 0; launch < launches; ++launch)
        plans[i]->run(sets[launch % sets.size()], stream);
    });
    double fastest = 1e9;
    for (int round = 0; round < 3; ++round) {
      const double seconds = stream.time([&] { stream.launch(graph); });
      fastest = std::min(fastest, seconds / static_cast<double>(launches));
      std::this_thread::sleep_for(std::chrono::duration<double>(3 * seconds));
    }
    fmt::print("{},{},{},{},{},{:.2f},{:.2f}\n", job.spec.m, job.spec.n, job.spec.k, job.kind,
               plans[i]->options().to_string(), job.candidates[i].seconds * 1e6, fastest * 1e6);
  }
  std::fflush(stdout);
}

}  // namespace

int main() try {
  const auto device = ws::Device::open("cuda");
  std::vector<Job> jobs;
  for (std::string line; std::getline(std::cin, line);) jobs.push_back(read_job(device, line));

  // Later jobs' kernels go into the cache while earlier ones are timed.
  std::vector<std::pair<const Job*, ws::GemmOptions>> kernels;
  for (const Job& job : jobs) {
    for (const ws::GemmCandidate& candidate : job.candidates) kernels.emplace_back(&job, candidate.options);
  }
  const std::jthread compiler([&] {
    in_parallel(kernels.size(), [&](std::size_t i) {
      static_cast<void>(ws::CompileCache::shared().compile(
          ws::gemm_kernel(device.target(), kernels[i].first->spec, kernels[i].second)));
    });
  });
  const ws::Stream stream = device.create_stream();
  fmt::print("m,n,k,kind,options,estimated_us,measured_us\n");
  for (const Job& job : jobs) time_job(device, stream, job);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
