#include "daemon/runtime/event_loop.hpp"

#include <systemd/sd-event.h>

#include <csignal>
#include <system_error>
#include <utility>

#include "os/fd.hpp"

namespace madtun {
namespace {

constexpr uint64_t kTimerAccuracyUs = 250;

void check_sd_result(int result, const char* operation) {
  if (result < 0) throw std::system_error(-result, std::generic_category(), operation);
}

}  // namespace

struct EventLoop::Source::State {
  State(EventLoop& owner, Handler on_event)
      : loop(owner), handler(std::make_shared<Handler>(std::move(on_event))) {}
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() { sd_event_source_disable_unref(source); }

  // A handler may destroy its own source and then close the descriptor. The source is therefore
  // unregistered immediately, and only the handler is kept alive until it returns.
  static int dispatch(void* data) {
    State& self = *static_cast<State*>(data);
    EventLoop& owner = self.loop;
    const std::shared_ptr<Handler> run = self.handler;
    self.deadline = kNever;
    try {
      (*run)();
    } catch (...) {
      owner.handler_exception_ = std::current_exception();
      owner.stop();
    }
    return 0;
  }

  EventLoop& loop;
  std::shared_ptr<Handler> handler;
  sd_event_source* source = nullptr;
  Time deadline = kNever;
};

void EventLoop::Source::set_enabled(bool is_enabled) {
  check_sd_result(
      sd_event_source_set_enabled(state_->source, is_enabled ? SD_EVENT_ON : SD_EVENT_OFF),
      "sd_event_source_set_enabled");
}

void EventLoop::Source::watch_writable(bool is_enabled) {
  check_sd_result(
      sd_event_source_set_io_events(state_->source, is_enabled ? EPOLLIN | EPOLLOUT : EPOLLIN),
      "sd_event_source_set_io_events");
}

void EventLoop::Source::set_fd(int fd) {
  check_sd_result(sd_event_source_set_io_fd(state_->source, fd), "sd_event_source_set_io_fd");
}

void EventLoop::Source::set_deadline(Time deadline) {
  if (state_->deadline == deadline) return;
  // A destructor may set a deadline after the loop has finished, which sd-event would reject.
  if (sd_event_get_state(state_->loop.event_) == SD_EVENT_FINISHED) return;
  state_->deadline = deadline;
  if (deadline == kNever) return set_enabled(false);
  const auto time = std::chrono::ceil<std::chrono::microseconds>(deadline.time_since_epoch());
  check_sd_result(sd_event_source_set_time(state_->source, std::max<int64_t>(time.count(), 0)),
                  "sd_event_source_set_time");
  check_sd_result(sd_event_source_set_enabled(state_->source, SD_EVENT_ONESHOT),
                  "sd_event_source_set_enabled");
}

EventLoop::EventLoop() {
  check_sd_result(sd_event_new(&event_), "sd_event_new");
  check_sd_result(sd_event_set_watchdog(event_, 1), "sd_event_set_watchdog");
}

EventLoop::~EventLoop() { sd_event_unref(event_); }

template <class Add>
EventLoop::Source EventLoop::create_source(Handler handler, Add add_source) {
  Source source;
  source.state_ = std::make_shared<Source::State>(*this, std::move(handler));
  check_sd_result(add_source(&source.state_->source, source.state_.get()),
                  "cannot add an event source");
  return source;
}

EventLoop::Source EventLoop::add_io_source(int fd, Handler handler) {
  return create_source(std::move(handler), [&](sd_event_source** source, void* state) {
    const auto callback = [](auto*, int, uint32_t, void* data) {
      return Source::State::dispatch(data);
    };
    return sd_event_add_io(event_, source, fd, EPOLLIN, callback, state);
  });
}

EventLoop::Source EventLoop::add_signal_source(int signal, Handler handler) {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, signal);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  return create_source(std::move(handler), [&](sd_event_source** source, void* state) {
    const auto callback = [](auto*, auto*, void* data) { return Source::State::dispatch(data); };
    return sd_event_add_signal(event_, source, signal, callback, state);
  });
}

EventLoop::Source EventLoop::add_timer(Handler handler) {
  Source timer = create_source(std::move(handler), [&](sd_event_source** source, void* state) {
    const auto callback = [](auto*, uint64_t, void* data) { return Source::State::dispatch(data); };
    return sd_event_add_time(event_, source, CLOCK_MONOTONIC, 0, kTimerAccuracyUs, callback, state);
  });
  timer.set_enabled(false);
  return timer;
}

// This monitors a descriptor that is always readable. An sd-event defer source would remain the
// oldest pending source, and starve all others.
EventLoop::Source EventLoop::add_poll_source(Handler handler) {
  const auto always_ready = std::make_shared<EventFd>();
  always_ready->raise();
  Source poll_source =
      add_io_source(always_ready->get_fd(), [always_ready, run = std::move(handler)] { run(); });
  poll_source.set_enabled(false);
  return poll_source;
}

void EventLoop::run() {
  check_sd_result(sd_event_loop(event_), "sd_event_loop");
  if (handler_exception_) std::rethrow_exception(handler_exception_);
}

void EventLoop::stop() { sd_event_exit(event_, 0); }

}  // namespace madtun
