// What a Task can wait for: a time, a notification, or the result of an operation with a callback.
// All three resume it from a timer, and stop waiting when it is destroyed.
#pragma once

#include <boost/intrusive/list.hpp>

#include <memory>

#include "async/task.hpp"
#include "async/timer_queue.hpp"

namespace madtun {

// `co_await SleepUntil(timers, deadline)`. It suspends even if the deadline has passed.
class [[nodiscard]] SleepUntil : public Timer {
 public:
  SleepUntil(TimerQueue& timers, Time deadline) : Timer(timers), deadline_(deadline) {}

  bool await_ready() const { return false; }
  void await_suspend(std::coroutine_handle<> coroutine) {
    coroutine_ = coroutine;
    set(deadline_);
  }
  void await_resume() const {}

 private:
  void on_expired() final { coroutine_.resume(); }

  Time deadline_;
  std::coroutine_handle<> coroutine_;
};

// A condition variable for Tasks.
class Condition {
  using Hook =
      boost::intrusive::list_base_hook<boost::intrusive::link_mode<boost::intrusive::auto_unlink>>;

 public:
  class [[nodiscard]] Waiter final : public SleepUntil, public Hook {
   public:
    Waiter(Condition& condition, Time deadline) : SleepUntil(condition.timers_, deadline) {
      condition.waiters_.push_back(*this);
    }
    bool await_resume() const { return !is_linked(); }
  };

  explicit Condition(TimerQueue& timers) : timers_(timers) {}

  // The result of co_await is true after notify_all(), and false if `deadline` came first.
  Waiter wait(Time deadline = kNever) { return {*this, deadline}; }
  // Tests `predicate` now and after each notify_all(). Returns its value at `deadline` at the
  // latest.
  Task<bool> wait_until(std::move_only_function<bool()> predicate, Time deadline = kNever) {
    while (!predicate()) {
      const bool is_notified = co_await wait(deadline);
      if (!is_notified) co_return predicate();
    }
    co_return true;
  }
  // The Tasks that are waiting now resume in the next run of the timers, not inside this call.
  void notify_all() {
    waiters_.clear_and_dispose([](Waiter* waiter) { waiter->set(kImmediately); });
  }

 private:
  TimerQueue& timers_;
  boost::intrusive::list<Waiter, boost::intrusive::constant_time_size<false>> waiters_;
};

template <class T>
class Future;

// The producer's side of a Future. It can be copied into callbacks.
template <class T>
class Promise {
 public:
  // Whether the Future has been destroyed, so that the operation can be abandoned.
  bool is_cancelled() const { return state_.expired(); }
  // Does nothing if it is cancelled.
  void set_value(T value) const {
    if (const auto state = state_.lock()) {
      state->value.emplace(std::move(value));
      state->completion.notify_all();
    }
  }

 private:
  friend class Future<T>;
  struct State {
    Condition completion;
    std::optional<T> value{};
  };
  explicit Promise(std::weak_ptr<State> state) : state_(std::move(state)) {}

  std::weak_ptr<State> state_;
};

// The result of an operation that has already started, so a Task can start several and then await
// each. It is awaited at most once.
template <class T>
class [[nodiscard]] Future {
 public:
  explicit Future(TimerQueue& timers) : state_(new State{Condition(timers)}) {}
  Future(Future&&) noexcept = default;
  Future& operator=(Future&&) noexcept = default;

  Promise<T> get_promise() const { return Promise<T>(state_); }
  bool is_ready() const { return state_->value.has_value(); }
  Task<T> operator co_await() {
    if (!is_ready()) co_await state_->completion.wait();
    co_return std::move(*state_->value);
  }

 private:
  using State = Promise<T>::State;
  std::shared_ptr<State> state_;
};

}  // namespace madtun
