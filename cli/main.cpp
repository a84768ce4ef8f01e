#include <cstdio>
#include <new>

#include "commands.hpp"
#include "messages.hpp"

namespace wavesmith::cli {
namespace {

constexpr int status_done = 0;
constexpr int status_failed_check = 1;
constexpr int status_bad_input = 2;

int run_command(int count, const char* const* words) {
  const std::optional<Invocation> invocation = parse_arguments(count, words);
  if (!invocation) return status_done;
  const Report report = std::visit([](const auto& request) { return run(request); }, invocation->request);
  fmt::print("{}", report.printed(invocation->json));
  if (std::fflush(stdout) != 0) refuse("cannot write the result to standard output.");
  return report.failed ? status_failed_check : status_done;
}

int complain(const char* message, int status) {
  std::fprintf(stderr, "wavesmith: %s\n", printable(message).c_str());
  return status;
}

}  // namespace
}  // namespace wavesmith::cli

int main(int argc, char** argv) {
  using namespace wavesmith::cli;
  try {
    return run_command(argc, argv);
  } catch (const wavesmith::Error& error) {
    return complain(error.what(),
                    error.kind() == wavesmith::Error::Kind::fault ? status_failed_check : status_bad_input);
  } catch (const std::bad_alloc&) {
    return complain("the problem is too large for memory: an allocation failed.", status_bad_input);
  } catch (const std::exception& error) {
    return complain(error.what(), status_bad_input);
  }
}
