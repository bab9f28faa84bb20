#include "daemon/runtime/waiting_clients.hpp"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace madtun {

void WaitingClients::add_waiter(const ControlConnectionPtr& client, Condition condition,
                                Time deadline, Handler handler) {
  waiters_.push_back({client, std::move(condition), deadline, std::move(handler)});
  notify();
}

void WaitingClients::check_waiters() {
  const Time now = Clock::now();
  Time next_deadline = kNever;
  std::erase_if(waiters_, [&](const Waiter& waiter) {
    const ControlConnectionPtr client = waiter.client.lock();
    if (!client) return true;
    if (now < waiter.deadline && !waiter.condition()) {
      next_deadline = std::min(next_deadline, waiter.deadline);
      return false;
    }
    try {
      waiter.handler(client);
    } catch (const std::runtime_error& error) {
      client->send_final_line(make_error_line(error));
    }
    return true;
  });
  timer_.set_deadline(next_deadline);
}

}  // namespace madtun
