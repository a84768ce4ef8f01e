#pragma once

// The C++ API takes a body as a callback, and Python writes it as a block. So the C++ call runs on a fiber,
// which pauses in its callback for as long as Python is in the block. wavesmith/_blocks.py is the other half.

#include <memory>

#include "binding.hpp"
#include "fiber.hpp"
#include "wavesmith/builder/builder.hpp"

namespace wavesmith::python {

class Block;

/// The blocks of one kernel that have not ended.
struct OpenBlocks {
  std::vector<const Block*> unentered;
  std::vector<const Block*> entered;  ///< Outermost first.
  /// Once a block has gone wrong, part of the kernel is missing. This says why it can never be finished.
  std::optional<Error> flaw;

  /// For `otherwise`: the `when` that has just ended, and the Python frame that it was in.
  struct Branch {
    Value condition;
    const void* frame;
  };
  std::optional<Branch> last_branch;

  /// Until it is finished.
  std::optional<Builder> builder;

  /// Throws unless every block has run to its end.
  void require_none() const;
};

/// A C++ object whose methods open blocks.
template <typename T>
struct WithBlocks : T {
  std::shared_ptr<OpenBlocks> blocks;
};
using PythonBuilder = WithBlocks<Builder>;

class Block {
 public:
  /// Makes the C++ call, with callbacks that call `body`. It must own all that it uses.
  using Call = std::function<void(Block&)>;

  Block(std::shared_ptr<OpenBlocks> blocks, Call call);
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block();

  /// Lets Python record the body. It gets nothing, one value or a tuple.
  template <typename... Given>
  void body(const Given&... given) {
    Fiber::on_python_stack([&] { given_ = nb::make_tuple<nb::rv_policy::copy>(given...); });
    fiber_.pause();
  }

  /// Ends the body that is being recorded, if any. Gives what the next one gets, or None if there is none.
  nb::object advance();
  /// Unwinds the C++ call, and keeps the kernel from being finished. With no reason, it was left early.
  void abandon(const std::string& reason);

  [[nodiscard]] SourceLocation where() const { return where_; }

 private:
  enum class State { unentered, in_call, in_body, ended };

  void end();

  std::shared_ptr<OpenBlocks> blocks_;
  SourceLocation where_ = python_line();
  State state_ = State::unentered;
  std::int64_t callback_ = 0;  // The one that entered it.
  nb::object given_;
  Fiber fiber_;
};

/// `name` is the C++ function's, for messages. A loop's body runs many times on the device.
nb::object branch_block(const char* name, std::shared_ptr<OpenBlocks> blocks, Block::Call call);
/// `condition` is a Python function that `call` runs at the start of the body.
nb::object loop_block(const char* name, std::shared_ptr<OpenBlocks> blocks, Block::Call call,
                      nb::handle condition = nb::none());
/// For a body that may be recorded any number of times: Python writes it with `for`.
nb::object repeated_block(const char* name, std::shared_ptr<OpenBlocks> blocks, Block::Call call);

/// Checks a loop whose body is some Python functions, as a block's body is checked.
class CallbackLoop {
 public:
  CallbackLoop(std::shared_ptr<OpenBlocks> blocks, const nb::tuple& functions);

  /// To be called each time that the last function has run.
  void end_pass() const;

 private:
  void refuse_if(const nb::object& reason) const;

  std::shared_ptr<OpenBlocks> blocks_;
  SourceLocation where_ = python_line();
  nb::object watch_;
};

/// Runs Python code that C++ has called back, from any stack. It must close the blocks that it opens.
void run_callback(const std::function<void()>& code);

}  // namespace wavesmith::python
