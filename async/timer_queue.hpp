// Timers on a clock that the caller supplies. Nothing here reads a clock or starts a thread.
//
// The queue is a binary heap, and each timer knows its index in it. Setting and cancelling take
// O(log n), and allocate only when the heap grows beyond its previous maximum size.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "mad/time.hpp"

namespace madtun {

// As a deadline: expire in the next call of TimerQueue::run_expired().
inline constexpr Time kImmediately{};

class TimerQueue;

// Destroying a timer cancels it. The queue must outlive its timers.
class Timer {
 public:
  explicit Timer(TimerQueue& queue) : queue_(&queue) {}
  Timer(const Timer&) = delete;
  Timer& operator=(const Timer&) = delete;

  // Replaces the deadline. kNever cancels the timer.
  void set(Time deadline);
  void set_if_earlier(Time deadline) {
    if (deadline < get_deadline()) set(deadline);
  }
  void cancel() {
    if (is_set()) set(kNever);
  }
  bool is_set() const { return heap_index_ != kNotInHeap; }
  // Returns kNever if the timer is not set.
  Time get_deadline() const;

 protected:
  ~Timer() { cancel(); }

 private:
  friend class TimerQueue;
  static constexpr uint32_t kNotInHeap = UINT32_MAX;

  // The timer is no longer set at this point. The callee may set it again, or destroy it.
  virtual void on_expired() = 0;

  TimerQueue* queue_;
  uint32_t heap_index_ = kNotInHeap;
  uint32_t last_run_ = 0;  // The value of TimerQueue::run_count_ when it last expired.
};

// A timer whose callback must not destroy it.
class CallbackTimer final : public Timer {
 public:
  CallbackTimer(TimerQueue& queue, std::move_only_function<void()> callback)
      : Timer(queue), callback_(std::move(callback)) {}

 private:
  void on_expired() override { callback_(); }

  std::move_only_function<void()> callback_;
};

class TimerQueue {
 public:
  TimerQueue() = default;
  TimerQueue(const TimerQueue&) = delete;
  TimerQueue& operator=(const TimerQueue&) = delete;

  // Returns kNever if no timer is set.
  Time get_next_deadline() const { return heap_.empty() ? kNever : heap_.front().deadline; }

  // Runs the timers whose deadline is at most `now`, by deadline and then in the order in which
  // they were set. It returns early at a timer that has already run in this call, so a timer yields
  // to the caller by setting itself to `now`, or after `max_count` timers.
  void run_expired(Time now, size_t max_count = SIZE_MAX);

 private:
  friend class Timer;
  struct Entry {
    Time deadline;
    uint64_t sequence;
    Timer* timer;

    bool operator<(const Entry& other) const {
      return deadline != other.deadline ? deadline < other.deadline : sequence < other.sequence;
    }
  };

  // Stores `entry` in the vacant position `index`, or above or below it as the heap order requires.
  void sift(size_t index, Entry entry);

  std::vector<Entry> heap_;
  uint64_t next_sequence_ = 0;
  uint32_t run_count_ = 0;
};

inline Time Timer::get_deadline() const {
  return is_set() ? queue_->heap_[heap_index_].deadline : kNever;
}

}  // namespace madtun
