#pragma once

#include <initializer_list>
#include <string_view>

#include "common/devices.hpp"

namespace wavesmith::test {

inline void expect_parts(const std::string& message, std::initializer_list<std::string_view> parts,
                         SourceLocation where = here()) {
  for (const std::string_view part : parts) {
    if (message.find(part) != std::string::npos) continue;
    ADD_FAILURE_AT(where.file, where.line) << "\"" << part << "\" is not in: " << message;
  }
}

inline void expect_refusal(SourceLocation where, const std::function<void()>& action,
                           std::initializer_list<std::string_view> parts) {
  const testing::ScopedTrace trace(where.file, where.line, "refusal");
  const std::string message = error_of(action);
  EXPECT_THAT(message, testing::StartsWith(where.to_string() + ": "));
  expect_parts(message, parts, where);
}

}  // namespace wavesmith::test

// The expression must throw an Error that starts with this very line, and holds each of the given texts.
#define EXPECT_REFUSED(expression, ...) \
  wavesmith::test::expect_refusal(wavesmith::here(), [&] { (void)(expression); }, {__VA_ARGS__})
// The same for errors that belong to no line.
#define EXPECT_INVALID(expression, ...) \
  wavesmith::test::expect_parts(wavesmith::test::error_of([&] { (void)(expression); }), {__VA_ARGS__})
