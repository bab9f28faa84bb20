// The FIFO event queue of each channel.
//
// Each event is charged to one id, its owner. The owner of a CONNECT_REQUEST is the listener.
// Events are also indexed by owner, so destroying or migrating an id does not search the channel.
#pragma once

#include <netinet/in.h>
#include <rdma/rdma_user_cm.h>

#include <functional>
#include <list>
#include <unordered_map>

#include "guest/rdmacm/ucma/host.hpp"

namespace madtun::rdmacm {

// librdmacm's rdma_cm_event_type, which the kernel's headers do not define.
enum class EventType : uint32_t {
  addr_resolved = 0,
  addr_error = 1,
  route_resolved = 2,
  route_error = 3,
  connect_request = 4,
  connect_response = 5,
  unreachable = 7,
  rejected = 8,
  established = 9,
  disconnected = 10,
  device_removal = 11,
  multicast_join = 12,
  multicast_error = 13,
  timewait_exit = 15,
};

struct QueuedEvent {
  uint32_t owner;
  rdma_ucm_event_resp response;

  EventType get_type() const { return static_cast<EventType>(response.event); }
};

class EventQueues {
 public:
  explicit EventQueues(Host& host) : host_(host) {}

  bool has_events(ChannelId channel) const { return by_channel_.contains(channel); }
  // All of an owner's events must be on one channel.
  void push(ChannelId channel, const QueuedEvent& event);
  std::optional<QueuedEvent> pop(ChannelId channel);
  std::vector<QueuedEvent> pop_owner_events(ChannelId channel, uint32_t owner);
  // Returns the number of events erased.
  uint32_t erase_owner_events(ChannelId channel, uint32_t owner,
                              const std::function<bool(const QueuedEvent&)>& predicate);

  size_t count_entries() const { return by_channel_.size() + by_owner_.size(); }

 private:
  using Queue = std::list<QueuedEvent>;

  QueuedEvent pop_first_event(ChannelId channel, uint32_t owner);
  void erase_empty_lists(ChannelId channel, uint32_t owner);

  Host& host_;
  // Neither map contains an empty list.
  std::unordered_map<ChannelId, Queue> by_channel_;
  std::unordered_map<uint32_t, std::list<Queue::iterator>> by_owner_;
};

}  // namespace madtun::rdmacm
