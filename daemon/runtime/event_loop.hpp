// A wrapper for sd-event that adds RAII and exceptions. A handler may destroy its own source.
#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <memory>

#include "mad/time.hpp"

struct sd_event;
struct sd_event_source;

namespace madtun {

class EventLoop {
 public:
  using Handler = std::function<void()>;

  // The handler stays registered for the lifetime of this object.
  class Source {
   public:
    void set_enabled(bool is_enabled);
    void watch_writable(bool is_enabled);  // For an I/O source.
    void set_fd(int fd);               // For an I/O source. The old descriptor must still be open.
    void set_deadline(Time deadline);  // For a timer, which fires once. kNever disables it.

   private:
    friend class EventLoop;
    struct State;
    std::shared_ptr<State> state_;
  };

  EventLoop();
  EventLoop(const EventLoop&) = delete;
  EventLoop& operator=(const EventLoop&) = delete;
  ~EventLoop();

  Source add_io_source(int fd, Handler handler);
  Source add_signal_source(int signal, Handler handler);
  // These two sources are initially disabled. An enabled poll source runs on every iteration, and
  // prevents the loop from sleeping.
  Source add_timer(Handler handler);
  Source add_poll_source(Handler handler);

  // Runs until stop() is called, or until a handler throws. That exception is rethrown.
  void run();
  void stop();

 private:
  template <class Add>
  Source create_source(Handler handler, Add add_source);

  sd_event* event_ = nullptr;
  std::exception_ptr handler_exception_;
};

}  // namespace madtun
