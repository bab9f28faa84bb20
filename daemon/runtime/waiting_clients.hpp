// Control clients that wait for a condition on the VFs. Only the routing thread may use this class.
//
// The conditions are evaluated after notify(), at most once in an iteration of the loop. The
// control server bounds the number of clients.
#pragma once

#include <functional>
#include <list>
#include <memory>

#include "control/control_connection.hpp"
#include "daemon/runtime/event_loop.hpp"

namespace madtun {

class WaitingClients {
 public:
  using Condition = std::function<bool()>;
  using Handler = std::function<void(const ControlConnectionPtr&)>;

  explicit WaitingClients(EventLoop& loop) : timer_(loop.add_timer([this] { check_waiters(); })) {}

  // Calls `handler` once `condition` is true or `deadline` has passed, unless `client` has
  // disconnected. An exception from `handler` is sent to the client.
  void add_waiter(const ControlConnectionPtr& client, Condition condition, Time deadline,
                  Handler handler);
  // Call when a VF's state or the configuration has changed.
  void notify() {
    if (!waiters_.empty()) timer_.set_deadline(Clock::now());
  }

 private:
  struct Waiter {
    std::weak_ptr<ControlConnection> client;
    Condition condition;
    Time deadline;
    Handler handler;
  };

  void check_waiters();

  std::list<Waiter> waiters_;
  EventLoop::Source timer_;
};

}  // namespace madtun
