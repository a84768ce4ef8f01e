// What the commands of `gemm` and `attention` document beyond their signatures. Other operators need none of
// it.
#pragma once

#include <map>

#include "wavesmith/operator/timing.hpp"

namespace wavesmith::cli {

// Another library's implementation of an operator, which `bench` times beside ours.
struct Baseline {
  std::string name;
  // Its fastest kernel for these trials that gives the right result, if it has one.
  std::function<std::optional<Contender>(const Trials&)> fastest;
};

// cuBLASLt or hipBLASLt. It throws if the library is not installed.
Baseline open_vendor_gemm(const Device& device);

// A flag that pins one choice of the configuration, as --config does.
struct PinFlag {
  std::string name;
  std::string help;
  std::string unset = "0";  // This value leaves the choice to the library.
};

struct FrontDoor {
  std::vector<PinFlag> pins = {};
  // Its operands are a and b, so it has --layout and --tile, and files that batch as in `numpy.matmul`.
  bool is_matmul = false;
  std::map<std::string, std::string> json_names = {};  // The reports' keys for axes and attributes.
  std::map<std::string, std::string> column_synonyms = {};
  // Adds the types that the flags leave out, which differ in a benchmark.
  Settings (*with_usual_types)(const Settings& given, bool is_timed) = [](const Settings& given, bool) {
    return given;
  };
  // Whether the cost model's estimate is a time, and not only a rank.
  bool (*is_calibrated)(const Target&, const Specialization&) = nullptr;
  Baseline (*open_baseline)(const Device&) = nullptr;
};

const FrontDoor& front_door_of(const Operator& op);

}  // namespace wavesmith::cli
