#include "guest/rdmacm/ucma/id_table.hpp"

#include <cstring>
#include <utility>

namespace madtun::rdmacm {

rdma_ucm_event_resp make_event(const CmId& id, EventType type, int status) {
  rdma_ucm_event_resp event;
  std::memset(&event, 0, sizeof event);  // Braces would zero only the union's first member.
  event.uid = id.uid;
  event.id = id.handle;
  event.event = static_cast<uint32_t>(type);
  event.status = status;
  return event;
}

ChannelId IdTable::open_channel() {
  for (;;) {
    const ChannelId channel{++last_channel_};
    if (channel != ChannelId::none && channels_.try_emplace(channel).second) return channel;
  }
}

CmId& IdTable::add(CmId id, ChannelId channel) {
  // In librdmacm, the handle UINT32_MAX means no id.
  do {
    id.handle = ++last_handle_;
  } while (id.handle == UINT32_MAX || ids_.contains(id.handle));
  CmId& stored = ids_.emplace(auto(id.handle), std::move(id)).first->second;
  set_channel(stored, channel);
  return stored;
}

void IdTable::set_channel(CmId& id, ChannelId channel) {
  if (channel != ChannelId::none) channels_.at(channel).insert(id.handle);
  if (id.channel != ChannelId::none) channels_.at(id.channel).erase(id.handle);
  id.channel = channel;
}

CmId* IdTable::find(uint32_t handle) {
  const auto it = ids_.find(handle);
  return it != ids_.end() && it->second.channel != ChannelId::none ? &it->second : nullptr;
}

void IdTable::migrate(CmId& id, ChannelId channel) {
  if (channel == id.channel) return;
  for (const QueuedEvent& event : events_.pop_owner_events(id.channel, id.handle)) {
    events_.push(channel, event);
  }
  set_channel(id, channel);
}

void IdTable::erase(CmId& id) {
  const uint32_t handle = id.handle;
  for (const QueuedEvent& event : events_.pop_owner_events(id.channel, handle)) {
    if (event.get_type() == EventType::connect_request) erase(at(event.response.id));
  }
  release_(id);
  set_channel(id, ChannelId::none);
  ids_.erase(handle);
}

void IdTable::erase_channel(ChannelId channel) {
  const auto& handles = channels_.at(channel);
  while (!handles.empty()) erase(at(*handles.begin()));
  channels_.erase(channel);
}

void IdTable::post_event(const CmId& owner, const rdma_ucm_event_resp& event) {
  if (owner.uid != 0) events_.push(owner.channel, {owner.handle, event});
}

void IdTable::post_connect_request(CmId& listener, const rdma_ucm_event_resp& event) {
  events_.push(listener.channel, {listener.handle, event});
  ++listener.queued_request_count;
}

uint32_t IdTable::erase_multicast_events(const CmId& owner, uint32_t member) {
  return events_.erase_owner_events(owner.channel, owner.handle, [&](const QueuedEvent& event) {
    const EventType type = event.get_type();
    return (type == EventType::multicast_join || type == EventType::multicast_error) &&
           event.response.id == member;
  });
}

std::optional<rdma_ucm_event_resp> IdTable::pop_event(ChannelId channel) {
  const std::optional<QueuedEvent> event = events_.pop(channel);
  if (!event) return std::nullopt;
  CmId& owner = at(event->owner);
  ++owner.events_reported;
  if (event->get_type() == EventType::connect_request) {
    --owner.queued_request_count;
    set_channel(at(event->response.id), channel);
  }
  return event->response;
}

}  // namespace madtun::rdmacm
