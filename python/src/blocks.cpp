#include "blocks.hpp"

#include <algorithm>

#include <fmt/core.h>

namespace wavesmith::python {
namespace {

// A callback runs inside a C++ call, which may have a branch of its own open. So no block may straddle its
// start or its end.
struct Callback {
  std::int64_t serial = 0;
  int open_blocks = 0;
};
thread_local Callback running_callback;

constexpr const char* never_entered =
    "this block was never entered, so nothing of it was recorded.\n"
    "  Write it as the head of a `with` statement, or for a pipeline of a `for` statement.";
constexpr const char* left_early =
    "this block was left before its end, by `break`, `return` or an exception, so the kernel lacks part of "
    "it.\n"
    "  Let every block run to its end. After an exception, start again with a new Builder.";

nb::object python_block(const char* kind, const char* name, bool is_loop, std::shared_ptr<OpenBlocks> blocks,
                        Block::Call call, nb::handle condition = nb::none()) {
  const nb::object block =
      nb::cast(new Block(std::move(blocks), std::move(call)), nb::rv_policy::take_ownership);
  return nb::module_::import_("wavesmith._blocks").attr(kind)(block, name, is_loop, condition);
}

}  // namespace

void OpenBlocks::require_none() const {
  if (flaw) throw Error(*flaw);
  if (!unentered.empty()) throw Error(unentered.front()->where(), never_entered);
  if (!entered.empty()) {
    throw Error(python_line(), fmt::format("`finish` was called before the end of the block at {}.",
                                           entered.back()->where().to_string()));
  }
}

Block::Block(std::shared_ptr<OpenBlocks> blocks, Call call)
    : blocks_(std::move(blocks)), fiber_([this, call = std::move(call)] { call(*this); }) {
  blocks_->unentered.push_back(this);
}

Block::~Block() {
  if (state_ != State::ended) abandon(state_ == State::unentered ? never_entered : left_early);
}

void Block::end() {
  if (state_ != State::unentered && callback_ == running_callback.serial) --running_callback.open_blocks;
  state_ = State::ended;
  std::erase(blocks_->unentered, this);
  std::erase(blocks_->entered, this);
}

void Block::abandon(const std::string& reason) {
  if (!blocks_->flaw) blocks_->flaw.emplace(where_, reason.empty() ? left_early : reason);
  if (state_ == State::in_call || state_ == State::ended) return;
  fiber_.cancel();
  end();
}

nb::object Block::advance() {
  if (state_ == State::ended) throw Error(where_, "this block has ended. A block is entered once.");
  if (state_ == State::unentered) {
    std::erase(blocks_->unentered, this);
    blocks_->entered.push_back(this);
    callback_ = running_callback.serial;
    ++running_callback.open_blocks;
    state_ = State::in_body;
  } else if (blocks_->entered.back() != this) {
    abandon(
        fmt::format("this block ends before the one at {}, which is inside it.\n"
                    "  Let every block run to its end.",
                    blocks_->entered.back()->where().to_string()));
  } else if (state_ == State::in_call || callback_ != running_callback.serial) {
    abandon("this block does not end in the function that entered it.");
  }
  if (blocks_->flaw) {
    abandon({});
    throw Error(*blocks_->flaw);
  }

  blocks_->last_branch.reset();
  state_ = State::in_call;
  bool has_body = false;
  try {
    has_body = fiber_.resume();
  } catch (...) {
    state_ = State::in_body;
    abandon({});
    throw;
  }
  state_ = State::in_body;
  if (has_body) return std::move(given_);
  end();
  return nb::none();
}

nb::object branch_block(const char* name, std::shared_ptr<OpenBlocks> blocks, Block::Call call) {
  return python_block("WithBlock", name, false, std::move(blocks), std::move(call));
}

nb::object loop_block(const char* name, std::shared_ptr<OpenBlocks> blocks, Block::Call call,
                      nb::handle condition) {
  return python_block("WithBlock", name, true, std::move(blocks), std::move(call), condition);
}

nb::object repeated_block(const char* name, std::shared_ptr<OpenBlocks> blocks, Block::Call call) {
  return python_block("ForBlock", name, true, std::move(blocks), std::move(call));
}

CallbackLoop::CallbackLoop(std::shared_ptr<OpenBlocks> blocks, const nb::tuple& functions)
    : blocks_(std::move(blocks)),
      watch_(nb::module_::import_("wavesmith._blocks").attr("CallbackLoop")(functions)) {
  refuse_if(watch_.attr("begin")());
}

void CallbackLoop::end_pass() const { refuse_if(watch_.attr("end_pass")()); }

void CallbackLoop::refuse_if(const nb::object& reason) const {
  if (reason.is_none()) return;
  if (!blocks_->flaw) blocks_->flaw.emplace(where_, nb::cast<std::string>(reason));
  throw Error(*blocks_->flaw);
}

void run_callback(const std::function<void()>& code) {
  Fiber::on_python_stack([&] {
    static std::int64_t callbacks = 0;
    const Callback outer = std::exchange(running_callback, {.serial = ++callbacks});
    try {
      code();
    } catch (...) {
      running_callback = outer;
      throw;
    }
    if (std::exchange(running_callback, outer).open_blocks != 0) {
      throw Error(python_line(),
                  "a function that was passed here returned with one of its blocks still open.");
    }
  });
}

void bind_blocks(nb::module_& m) {
  nb::class_<Block>(m, "_Block")
      .def_prop_ro("where", &Block::where)
      .def("advance", &Block::advance, nb::sig("def advance(self) -> tuple[typing.Any, ...] | None"))
      .def("abandon", &Block::abandon, "reason"_a = "");
}

}  // namespace wavesmith::python
