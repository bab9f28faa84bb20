// A process's ids, the channels that they belong to, and their queued events.
#pragma once

#include <functional>
#include <ranges>
#include <unordered_map>
#include <unordered_set>

#include "guest/rdmacm/ucma/cm_id.hpp"
#include "guest/rdmacm/ucma/event_queues.hpp"

namespace madtun::rdmacm {

rdma_ucm_event_resp make_event(const CmId& id, EventType type, int status = 0);

class IdTable {
 public:
  // `release` is called for each id before it is erased.
  IdTable(Host& host, std::function<void(CmId&)> release)
      : events_(host), release_(std::move(release)) {}

  ChannelId open_channel();
  // Assigns the handle, and adds the id to `channel` unless that is `none`.
  CmId& add(CmId id, ChannelId channel = ChannelId::none);
  CmId& at(uint32_t handle) { return ids_.at(handle); }
  // Returns null if there is no such id, or if its CONNECT_REQUEST is still queued.
  CmId* find(uint32_t handle);
  void migrate(CmId& id, ChannelId channel);
  // Both also erase the ids of a listener's queued CONNECT_REQUESTs, which the program has no
  // handles for.
  void erase(CmId& id);
  void erase_channel(ChannelId channel);
  auto get_all() { return ids_ | std::views::values; }

  // Discards the event if `owner` has no uid yet.
  void post_event(const CmId& owner, const rdma_ucm_event_resp& event);
  void post_event(const CmId& owner, EventType type, int status = 0) {
    post_event(owner, make_event(owner, type, status));
  }
  void post_connect_request(CmId& listener, const rdma_ucm_event_resp& event);
  // `event.id` and `member` are handles of a multicast member of `owner`.
  void post_multicast_event(const CmId& owner, const rdma_ucm_event_resp& event) {
    events_.push(owner.channel, {owner.handle, event});
  }
  // Returns the number of events erased.
  uint32_t erase_multicast_events(const CmId& owner, uint32_t member);
  bool has_events(ChannelId channel) const { return events_.has_events(channel); }
  std::optional<rdma_ucm_event_resp> pop_event(ChannelId channel);

  size_t count_entries() const { return ids_.size() + channels_.size() + events_.count_entries(); }

 private:
  void set_channel(CmId& id, ChannelId channel);

  EventQueues events_;
  std::function<void(CmId&)> release_;
  std::unordered_map<uint32_t, CmId> ids_;                                // By handle.
  std::unordered_map<ChannelId, std::unordered_set<uint32_t>> channels_;  // The handles of each.
  uint32_t last_handle_ = 0;
  uint32_t last_channel_ = 0;
};

}  // namespace madtun::rdmacm
