#include "guest/rdmacm/ucma/event_queues.hpp"

namespace madtun::rdmacm {

void EventQueues::push(ChannelId channel, const QueuedEvent& event) {
  Queue& queue = by_channel_[channel];
  by_owner_[event.owner].push_back(queue.insert(queue.end(), event));
  host_.on_events_changed(channel, true);
}

QueuedEvent EventQueues::pop_first_event(ChannelId channel, uint32_t owner) {
  Queue& queue = by_channel_.at(channel);
  auto& owner_events = by_owner_.at(owner);
  const QueuedEvent event = *owner_events.front();
  queue.erase(owner_events.front());
  owner_events.pop_front();
  erase_empty_lists(channel, owner);
  return event;
}

void EventQueues::erase_empty_lists(ChannelId channel, uint32_t owner) {
  if (by_owner_.at(owner).empty()) by_owner_.erase(owner);
  if (!by_channel_.at(channel).empty()) return;
  by_channel_.erase(channel);
  host_.on_events_changed(channel, false);
}

std::optional<QueuedEvent> EventQueues::pop(ChannelId channel) {
  const auto queue = by_channel_.find(channel);
  if (queue == by_channel_.end()) return std::nullopt;
  return pop_first_event(channel, queue->second.front().owner);
}

std::vector<QueuedEvent> EventQueues::pop_owner_events(ChannelId channel, uint32_t owner) {
  std::vector<QueuedEvent> events;
  while (by_owner_.contains(owner)) events.push_back(pop_first_event(channel, owner));
  return events;
}

uint32_t EventQueues::erase_owner_events(ChannelId channel, uint32_t owner,
                                         const std::function<bool(const QueuedEvent&)>& predicate) {
  if (!by_owner_.contains(owner)) return 0;
  const size_t erased_count = by_owner_.at(owner).remove_if([&](Queue::iterator event) {
    if (!predicate(*event)) return false;
    by_channel_.at(channel).erase(event);
    return true;
  });
  erase_empty_lists(channel, owner);
  return static_cast<uint32_t>(erased_count);
}

}  // namespace madtun::rdmacm
