#include "fiber.hpp"

#include <new>
#include <utility>

#include <sys/mman.h>

namespace wavesmith::python {
namespace {

// Only the pages that are touched take memory. The lowest are a guard.
constexpr std::size_t stack_bytes = 1 << 20;
constexpr std::size_t guard_bytes = 1 << 16;

struct Cancelled {};

// The one whose stack is in use. The GIL is held for as long as there is one.
Fiber* current_fiber = nullptr;

}  // namespace

Fiber::~Fiber() {
  cancel();
  free_stack();
}

void Fiber::allocate_stack() {
  void* memory =
      mmap(nullptr, stack_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  stack_ = memory;
  mprotect(stack_, guard_bytes, PROT_NONE);
  getcontext(&own_);
  own_.uc_stack = {.ss_sp = stack_, .ss_size = stack_bytes};
  own_.uc_link = &python_;
  makecontext(&own_, enter, 0);
}

void Fiber::free_stack() {
  if (stack_ != nullptr) munmap(std::exchange(stack_, nullptr), stack_bytes);
}

// A thread has one list of the exceptions being handled, so no switch of stacks happens inside a handler.
void Fiber::enter() {
  Fiber& fiber = *current_fiber;
  try {
    fiber.work_();
  } catch (...) {
    fiber.thrown_ = std::current_exception();
  }
  fiber.state_ = State::ended;
}

bool Fiber::resume() {
  if (state_ == State::ended) return false;
  if (state_ == State::fresh) allocate_stack();
  state_ = State::running;
  while (true) {
    current_fiber = this;
    swapcontext(&python_, &own_);
    current_fiber = nullptr;
    if (errand_ == nullptr) break;
    try {
      (*std::exchange(errand_, nullptr))();
    } catch (...) {
      thrown_ = std::current_exception();
    }
  }
  if (state_ == State::paused) return true;
  free_stack();
  if (thrown_) std::rethrow_exception(std::exchange(thrown_, nullptr));
  return false;
}

void Fiber::cancel() noexcept {
  if (state_ != State::paused) return;
  is_cancelled_ = true;
  current_fiber = this;
  swapcontext(&python_, &own_);
  current_fiber = nullptr;
  thrown_ = nullptr;
}

void Fiber::pause() {
  state_ = State::paused;
  swapcontext(&own_, &python_);
  if (is_cancelled_) throw Cancelled();
}

void Fiber::on_python_stack(const std::function<void()>& errand) {
  Fiber* fiber = current_fiber;
  if (fiber == nullptr) return errand();
  fiber->errand_ = &errand;
  swapcontext(&fiber->own_, &fiber->python_);
  if (fiber->thrown_) std::rethrow_exception(std::exchange(fiber->thrown_, nullptr));
}

}  // namespace wavesmith::python
