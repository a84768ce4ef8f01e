// Compares a device's results with an operator's reference.
#pragma once

#include <map>
#include <memory>
#include <set>

#include "wavesmith/operator/operator.hpp"

namespace WAVESMITH_API wavesmith {

/// A strided array on the host, whose elements are read as doubles. Copies share its bytes.
struct HostTensor {
  /// Waits for the device, and copies the tensor to the host.
  static HostTensor download(const Tensor& tensor);

  /// An index outside the extents is an Error.
  [[nodiscard]] double at(std::span<const std::int64_t> index) const;
  template <std::integral... Indices>
  double operator()(Indices... index) const {
    return at(std::array<std::int64_t, sizeof...(Indices)>{static_cast<std::int64_t>(index)...});
  }
  /// The elements along the last axis, at these indices of the others.
  [[nodiscard]] std::vector<double> row(std::initializer_list<std::int64_t> index) const;
  /// With the last two axes swapped.
  [[nodiscard]] HostTensor transposed() const;

  std::shared_ptr<const std::vector<std::byte>> bytes;
  Scalar element = f32;
  std::vector<std::int64_t> extents;
  std::vector<std::int64_t> strides;
  std::int64_t offset = 0;
};

/// An element is correct if it equals some number within `error` of `value`, rounded to the element's type.
/// NaN and infinities must match exactly.
struct Expected {
  long double value = 0;
  long double error = 0;
  bool may_be_non_finite = false;  ///< Set it if an intermediate sum may overflow.
};

struct Mismatch {
  /// "element (0, 3, 5) of "c" is 1.5, and should be 2 within 0.001".
  [[nodiscard]] std::string to_string() const;

  std::string output;
  std::vector<std::int64_t> index;  ///< It has all the output's axes.
  double found = 0;
  double exact = 0;
  double bound = 0;
};

struct Verification {
  std::int64_t elements = 0;  ///< The total over all outputs.
  std::int64_t compared = 0;
  std::int64_t wrong = 0;
  /// Over the elements whose exact result is finite. It is infinite if the device's result for one of them is
  /// not finite.
  double largest_error = 0;
  std::optional<Mismatch> first_wrong = {};
};

struct VerifyOptions {
  /// Roughly how many multiplications the reference may spend. For a larger problem, it compares an evenly
  /// spread sample of the elements.
  double budget = 1 << 30;
  /// The inputs before they were rounded for the device. Correctness is judged on the rounded inputs, but the
  /// largest error is measured from these.
  std::map<std::string, HostTensor> originals = {};
};

/// Gives a `Reference` its inputs, and collects what it expects.
class Comparison {
 public:
  /// Any tensor of the call as it was before the run, with all its axes.
  [[nodiscard]] const HostTensor& input(std::string_view name) const;
  /// The index has all the output's axes.
  void expect(std::string_view output, std::span<const std::int64_t> index, const Expected& expected);
  void expect(std::string_view output, std::initializer_list<std::int64_t> index, const Expected& expected) {
    expect(output, std::span(index), expected);
  }

  [[nodiscard]] const Device& device() const { return device_; }
  [[nodiscard]] double budget() const { return budget_; }
  /// For each extent, the indices to compare. All indices are returned unless that would exceed the budget at
  /// `cost_of_each` for an element. In that case they are evenly spread, and include the first and the last.
  [[nodiscard]] std::vector<std::vector<std::int64_t>> choose(const std::vector<std::int64_t>& extents,
                                                              double cost_of_each) const;

 private:
  friend Verification verify(const Device&, const Call&, const std::function<void()>&, const VerifyOptions&);
  Comparison(Device device, double budget) : device_(std::move(device)), budget_(budget) {}

  Device device_;
  double budget_;
  std::map<std::string, HostTensor, std::less<>> before_;
  std::map<std::string, HostTensor, std::less<>> after_;
  std::set<const HostTensor*> compared_outputs_;
  Verification result_;
};

/// Reads the call's tensors, lets `run` compute the outputs in any way, waits, and compares them with the
/// operator's reference. It first fills each contiguous output that is not read with NaN. It is an Error if
/// the run changes an input or leaves such a NaN, or if the reference compares nothing of some output.
Verification verify(const Device& device, const Call& call, const std::function<void()>& run,
                    const VerifyOptions& options = {});

}  // namespace wavesmith
