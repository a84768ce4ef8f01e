// Fits the cost model's constants to gemm_sweep's times. It is built from the model's own source.
//
//   gemm_fit HEADER NAMES SWEEP.csv...
//
// HEADER is src/kernels/gemm/fitted_costs.hpp, whose numbers are the start of the search, and are rewritten.
// NAMES is a regular expression. A constant whose name does not match it stays as it is.
#include <algorithm>
#include <bit>
#include <bitset>
#include <cmath>
#include <fstream>
#include <iostream>
#include <numeric>
#include <regex>
#include <sstream>
#include <utility>

#include <fmt/core.h>

#include "kernels/gemm/fitted_costs.hpp"
#include "sweep_spec.hpp"

namespace ws = wavesmith;

namespace {

using Vector = std::vector<double>;

constexpr std::size_t constant_count = sizeof(ws::kernels::FittedCosts) / sizeof(double);
// The search is over the constants' logarithms, which keeps them positive.
using Point = std::array<double, constant_count>;
using Choice = std::bitset<constant_count>;

class Header {
 public:
  explicit Header(std::string path) : path_(std::move(path)) {
    std::ifstream file(path_);
    const std::regex constant(R"((\s*double (\w+) = )([^;]+)(;.*))");
    for (std::string line; std::getline(file, line); lines_.push_back(line)) {
      if (std::smatch match; std::regex_match(line, match, constant))
        constants_.push_back({lines_.size(), match[1], match[2], std::stod(match[3]), match[4]});
    }
    if (constants_.size() != constant_count) {
      throw ws::Error(fmt::format("{} has {} constants, and this program was built with {}.", path_,
                                  constants_.size(), constant_count));
    }
  }

  [[nodiscard]] Point point() const {
    Point point{};
    std::ranges::transform(constants_, point.begin(), [](const Constant& x) { return std::log(x.value); });
    return point;
  }

  [[nodiscard]] Choice matching(const std::regex& names) const {
    Choice chosen;
    for (std::size_t i = 0; i < constant_count; ++i) chosen[i] = std::regex_match(constants_[i].name, names);
    return chosen;
  }

  void rewrite(const Point& point) {
    for (std::size_t i = 0; i < constant_count; ++i) {
      const Constant& x = constants_[i];
      lines_[x.line] = fmt::format("{}{:.4g}{}", x.before, std::exp(point[i]), x.after);
    }
    std::ofstream file(path_);
    for (const std::string& line : lines_) file << line << '\n';
    if (!file.flush()) throw ws::Error("cannot write " + path_);
  }

 private:
  struct Constant {
    std::size_t line;
    std::string before;
    std::string name;
    double value;
    std::string after;
  };

  std::string path_;
  std::vector<std::string> lines_;
  std::vector<Constant> constants_;
};

const ws::Target& hopper() { return ws::Target::named("sm_90a"); }

// One product's configurations from one run. Runs are kept apart, as their chips and clocks differ.
struct Product {
  ws::GemmSpec spec;
  ws::kernels::Card card;
  std::vector<ws::kernels::GemmConfig> configs;
  Vector measured;  // Logarithms of seconds, like the estimates.

  [[nodiscard]] Vector estimated(Point point) const {
    for (double& x : point) x = std::exp(x);
    const auto costs = std::bit_cast<ws::kernels::FittedCosts>(point);
    Vector times;
    for (const ws::kernels::GemmConfig& config : configs)
      times.push_back(std::log(estimate_seconds(hopper(), card, spec, config, costs)));
    return times;
  }
};

void read_sweep(const std::string& path, std::vector<Product>& products) {
  std::ifstream file(path);
  std::string line;
  if (!std::getline(file, line)) throw ws::Error("cannot read " + path);
  for (std::string previous; std::getline(file, line);) {
    std::istringstream cells(line);
    std::array<std::string, 9> row;
    for (std::string& cell : row) std::getline(cells, cell, ',');
    const auto& [m, n, k, kind, options, estimated, back_to_back, apart, gigabytes_per_second] = row;
    if (options.empty() || gigabytes_per_second.empty()) continue;
    if (const std::string key = fmt::format("{} {} {} {}", m, n, k, kind);
        std::exchange(previous, key) != key) {
      const ws::GemmSpec spec = sweep_spec(std::stoll(m), std::stoll(n), std::stoll(k), kind);
      const ws::kernels::Card card{hopper().compute_units, std::stod(gigabytes_per_second) * 1e9};
      products.push_back({ws::kernels::packed_spec(hopper(), spec), card, {}, {}});
    }
    Product& product = products.back();
    const auto result = ws::kernels::configure(hopper(), product.spec, ws::GemmOptions::parse(options));
    if (const auto* obstacle = std::get_if<ws::kernels::Obstacle>(&result))
      throw ws::Error(fmt::format("{}: \"{}\" cannot run: {}.", path, line, obstacle->rule));
    product.configs.push_back(std::get<ws::kernels::GemmConfig>(result));
    // One choice serves both ways of running, and in a model most GEMMs follow somebody else's kernel.
    constexpr double share_apart = 0.75;
    product.measured.push_back(
        std::lerp(std::log(std::stod(back_to_back) * 1e-6), std::log(std::stod(apart) * 1e-6), share_apart));
  }
}

double dot(const Vector& x, const Vector& y) {
  return std::inner_product(x.begin(), x.end(), y.begin(), 0.0);
}

// The errors whose squares are to be least. A choice depends on the configurations that are fast, or that
// seem so at `weighed_at`, and hardly on an error that all of a product's share.
class Errors {
 public:
  Errors(const std::vector<Product>& products, const Point& start, const Point& weighed_at)
      : products_(products), start_(start) {
    constexpr double half_weight = 0.06;  // This far behind the best.
    for (const Product& product : products) {
      const Vector estimated = product.estimated(weighed_at);
      const double least_estimated = std::ranges::min(estimated);
      const double least_measured = std::ranges::min(product.measured);
      // Long products scatter less, and their best configurations lie closer together.
      const double precision = std::clamp(std::sqrt(std::exp(least_measured) / 20e-6), 0.7, 3.0);
      Vector& weights = weights_.emplace_back();
      for (std::size_t i = 0; i < estimated.size(); ++i) {
        const double behind = std::min(estimated[i] - least_estimated, product.measured[i] - least_measured);
        weights.push_back(precision / (1 + behind / half_weight));
      }
    }
  }

  [[nodiscard]] Vector at(const Point& point) const {
    constexpr double forgiven = 0.7;  // Of the shared error.
    constexpr double tether = 0.15;   // It holds in place the constants that the data say nothing about.
    Vector errors;
    for (std::size_t index = 0; index < products_.size(); ++index) {
      const Vector& weights = weights_[index];
      Vector own = products_[index].estimated(point);
      std::ranges::transform(own, products_[index].measured, own.begin(), std::minus());
      const double shared = dot(own, weights) / std::reduce(weights.begin(), weights.end());
      for (std::size_t i = 0; i < own.size(); ++i)
        errors.push_back(weights[i] * (own[i] - forgiven * shared));
    }
    for (std::size_t i = 0; i < constant_count; ++i) errors.push_back(tether * (point[i] - start_[i]));
    return errors;
  }

 private:
  const std::vector<Product>& products_;
  Point start_;
  std::vector<Vector> weights_;
};

// Each row ends in its right-hand side. The matrix is positive definite, so it needs no pivots.
Vector solve(std::vector<Vector> rows) {
  for (std::size_t pivot = 0; pivot < rows.size(); ++pivot) {
    for (std::size_t row = 0; row < rows.size(); ++row) {
      const double factor = row == pivot ? 0 : rows[row][pivot] / rows[pivot][pivot];
      for (std::size_t i = pivot; i <= rows.size(); ++i) rows[row][i] -= factor * rows[pivot][i];
    }
  }
  Vector solution;
  for (std::size_t row = 0; row < rows.size(); ++row) solution.push_back(rows[row].back() / rows[row][row]);
  return solution;
}

// One step of Levenberg and Marquardt's method.
Point improved(const Errors& errors, const Point& point, const Choice& free) {
  constexpr double nudge = 1e-4;
  const Vector now = errors.at(point);
  std::vector<Vector> slopes;
  for (std::size_t i = 0; i < constant_count; ++i) {
    Point nudged = point;
    nudged[i] += nudge;
    Vector& slope = slopes.emplace_back(free[i] ? errors.at(nudged) : now);
    std::ranges::transform(slope, now, slope.begin(), [](double x, double y) { return (x - y) / nudge; });
  }
  std::vector<Vector> equations(constant_count);
  for (std::size_t i = 0; i < constant_count; ++i) {
    for (const Vector& slope : slopes) equations[i].push_back(dot(slopes[i], slope));
    equations[i].push_back(dot(slopes[i], now));
  }
  Point best = point;
  double least = dot(now, now);
  for (const double damping : {1e-3, 1e-2, 1e-1, 1.0, 1e1, 1e2}) {
    std::vector<Vector> damped = equations;
    for (std::size_t i = 0; i < constant_count; ++i) damped[i][i] += damping;
    Point next{};
    std::ranges::transform(point, solve(std::move(damped)), next.begin(), std::minus());
    if (const Vector then = errors.at(next); dot(then, then) < least) {
      least = dot(then, then);
      best = next;
    }
  }
  return best;
}

void report(const char* when, const std::vector<Product>& products, const Point& point) {
  Vector losses;
  for (const Product& product : products) {
    const Vector estimated = product.estimated(point);
    const auto choice = std::ranges::min_element(estimated) - estimated.begin();
    losses.push_back(std::ranges::min(product.measured) - product.measured[choice]);
  }
  const Vector errors = Errors(products, point, point).at(point);
  fmt::print(
      "{}: squared error {:.3f}; over {} products the choice runs at {:.3f} of the best timed (worst "
      "{:.2f})\n",
      when, dot(errors, errors), losses.size(),
      std::exp(std::reduce(losses.begin(), losses.end()) / static_cast<double>(losses.size())),
      std::exp(std::ranges::min(losses)));
}

}  // namespace

int main(int count, char** arguments) try {
  if (count < 4) throw ws::Error("usage: gemm_fit HEADER NAMES SWEEP.csv...");
  Header header(arguments[1]);
  const Choice free = header.matching(std::regex(arguments[2]));
  if (free.none()) throw ws::Error(fmt::format("no constant's name matches \"{}\".", arguments[2]));
  std::vector<Product> products;
  for (int i = 3; i < count; ++i) read_sweep(arguments[i], products);
  if (products.empty()) throw ws::Error("the sweeps have no times.");

  constexpr int steps = 12;
  const Point start = header.point();
  Point point = start;
  report("before", products, point);
  for (int step = 0; step < steps; ++step) point = improved(Errors(products, start, point), point, free);
  report("after", products, point);
  header.rewrite(point);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
