#include "async/timer_queue.hpp"

#include <utility>

namespace madtun {

void Timer::set(Time deadline) {
  auto& heap = queue_->heap_;
  if (deadline != kNever) {
    if (!is_set()) heap.emplace_back();
    queue_->sift(is_set() ? heap_index_ : heap.size() - 1,
                 {deadline, queue_->next_sequence_++, this});
  } else if (is_set()) {
    const size_t index = std::exchange(heap_index_, kNotInHeap);
    const TimerQueue::Entry last = heap.back();
    heap.pop_back();
    if (index < heap.size()) queue_->sift(index, last);
  }
}

void TimerQueue::sift(size_t index, Entry entry) {
  const auto store = [&](const Entry& stored) {
    heap_[index] = stored;
    stored.timer->heap_index_ = static_cast<uint32_t>(index);
  };
  for (; index > 0 && entry < heap_[(index - 1) / 2]; index = (index - 1) / 2) {
    store(heap_[(index - 1) / 2]);
  }
  for (size_t child; (child = 2 * index + 1) < heap_.size(); index = child) {
    if (child + 1 < heap_.size() && heap_[child + 1] < heap_[child]) ++child;
    if (entry < heap_[child]) break;
    store(heap_[child]);
  }
  store(entry);
}

void TimerQueue::run_expired(Time now, size_t max_count) {
  ++run_count_;
  for (; max_count > 0 && !heap_.empty() && heap_.front().deadline <= now; --max_count) {
    Timer& timer = *heap_.front().timer;
    if (std::exchange(timer.last_run_, run_count_) == run_count_) return;
    timer.cancel();
    timer.on_expired();
  }
}

}  // namespace madtun
