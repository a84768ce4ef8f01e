// Finds a new token's row in the KV cache. The tables lie on the device, so only a kernel can check them.
#pragma once

#include <optional>

#include "wavesmith/builder/builder.hpp"
#include "wavesmith/operator/call.hpp"

namespace wavesmith::kernels {

struct Destination {
  Value exists;     // False for padding, and for a token with a bad start, length, page or slot.
  Value page, row;  // i64
  Value index;      // In its sequence, or 0 where that is unknown.
};

// An operator may lack that argument altogether.
inline bool has_query_starts(const Bindings& given) {
  return given.signature().find("q_starts") && given.has("q_starts");
}

class DestinationFinder {
 public:
  // Declares the kernel's parameters for the tables that the call has.
  DestinationFinder(const Builder& b, const Bindings& given);

  // With query starts, the whole block calls it, for the same token.
  [[nodiscard]] Destination find(const Value& token, const Value& tokens, const TensorParam& k_pages) const;

 private:
  [[nodiscard]] Value claim_of(const Value& sequence, const Value& token, const Value& tokens,
                               const Value& capacity) const;
  [[nodiscard]] Value search(const Value& token, const Value& tokens, const Value& capacity) const;

  const Builder& b_;
  std::optional<Value> slots_, q_starts_;
  TensorParam page_table_;
  Value kv_lengths_;
};

}  // namespace wavesmith::kernels
