// Coroutines for work that reads in sequence, on one thread.
//
// A Task owns its coroutine. Destroying the Task destroys the frame, with every Task that it awaits
// and every local variable, and so cancels all that they wait for. A Task is resumed only by
// TimerQueue::run_expired() (see async/wait.hpp), so it never runs inside another function's work.
//
// A coroutine takes its parameters by value, unless they outlive it. It must not destroy its own
// Task, and it must not throw.
#pragma once

#include <coroutine>
#include <exception>
#include <list>
#include <optional>
#include <utility>

namespace madtun {

template <class T>
struct TaskResult {
  void return_value(T result) { value.emplace(std::move(result)); }
  T release_value() { return std::move(*value); }
  std::optional<T> value;
};

template <>
struct TaskResult<void> {
  void return_void() {}
  void release_value() {}
};

// It starts when it is awaited, or by start(). A default-constructed Task has no coroutine.
template <class T = void>
class [[nodiscard]] Task {
 public:
  struct promise_type : TaskResult<T> {
    struct ResumeCaller : std::suspend_always {
      std::coroutine_handle<> await_suspend(std::coroutine_handle<promise_type> self) noexcept {
        return self.promise().caller;
      }
    };
    Task get_return_object() { return Task(Handle::from_promise(*this)); }
    std::suspend_always initial_suspend() { return {}; }
    ResumeCaller final_suspend() noexcept { return {}; }
    void unhandled_exception() { std::terminate(); }

    std::coroutine_handle<> caller = std::noop_coroutine();
  };

  Task() = default;
  Task(Task&& other) noexcept : handle_(std::exchange(other.handle_, {})) {}
  Task& operator=(Task other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~Task() {
    if (handle_) handle_.destroy();
  }

  // For a Task that nothing awaits: runs it, inside this call, up to its first suspension.
  void start() { handle_.resume(); }
  bool is_running() const { return handle_ && !handle_.done(); }

  bool await_ready() const { return false; }
  std::coroutine_handle<> await_suspend(std::coroutine_handle<> caller) {
    handle_.promise().caller = caller;
    return handle_;
  }
  T await_resume() { return handle_.promise().release_value(); }

 private:
  using Handle = std::coroutine_handle<promise_type>;
  explicit Task(Handle handle) : handle_(handle) {}

  Handle handle_;
};

// Owns any number of running Tasks.
class TaskGroup {
 public:
  // Also frees the Tasks that have finished, which takes time linear in the group's size.
  void start(Task<> task) {
    tasks_.remove_if([](const Task<>& existing) { return !existing.is_running(); });
    tasks_.emplace_back(std::move(task)).start();
  }
  void cancel_all() { tasks_.clear(); }

 private:
  std::list<Task<>> tasks_;
};

}  // namespace madtun
