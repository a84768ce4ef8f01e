#pragma once

// A model makes the same few calls again and again, with other addresses. Checking and reshaping the tensors
// would take a third of such a call's time, so the `Call` that came of them is kept.

#include <unordered_map>

#include "operator_call.hpp"

namespace wavesmith::python {

/// For the calls of one function with plain PyTorch tensors, which make one result. The GIL guards it.
class RepeatedCalls {
 public:
  /// All that a call depends on but its tensors' addresses. Empty if an attribute is of an unusual type.
  static std::string key_of(std::span<const nb::handle> tensors, std::span<const nb::handle> attributes);

  /// Gives the result, or null if no such call is known. `places` has each tensor's place in the signature.
  nb::object run(const std::string& key, std::span<const nb::handle> tensors, std::span<const int> places,
                 nb::handle device);
  /// Keeps a call that has run, unless it took copies or more than one launch.
  void remember(const std::string& key, OperatorCall& done, std::span<const int> places, nb::handle result);

 private:
  // Without its memory.
  struct View {
    int place;
    Scalar element;
    std::int64_t size;
    Sizes extents;
    Sizes strides;
  };
  struct Known {
    Call call;
    std::vector<View> views;  // The result's is last.
    Sizes result_extents;
    Sizes result_strides;
  };

  std::unordered_map<std::string, Known> known_;
};

}  // namespace wavesmith::python
