#include "guest/mad_layer.hpp"

#include <algorithm>
#include <cerrno>
#include <utility>

namespace madtun {
namespace {

// ibsim and madtun-agent use a TID's top 16 bits, so the key excludes them.
uint64_t make_request_key(const MadHeader& header) {
  return header.tid.value() << 16 | header.mgmt_class;
}

bool is_valid(const Registration& registration, bool uses_rmpp) {
  constexpr uint8_t kClassLimit = UMAD_CLASS_VENDOR_RANGE2_END + 1;
  constexpr uint8_t kVersionLimit = 0x83;
  const AgentKey& key = registration.agent_key;
  if (key.mgmt_class == 0) return true;  // An agent that only sends.
  return (key.mgmt_class < kClassLimit || is_smp_class(key.mgmt_class)) &&
         key.class_version < kVersionLimit && (!has_oui(key.mgmt_class) || key.oui) &&
         (!uses_rmpp || get_rmpp_header_size(key.mgmt_class) != 0);
}

// The kernel delivers a response's RMPP ACKs to the agent that is registered for the same method
// without the response bit. A response from any other agent stops after its first segment, with no
// error.
bool cannot_receive_acks(const Registration& sender, const Mad& mad) {
  const auto ack_method = static_cast<uint8_t>(mad.header().method & ~UMAD_METHOD_RESP_MASK);
  return mad.header().is_response() &&
         !(sender.agent_key == AgentKey::from_mad(mad) && sender.methods.has(ack_method));
}

// RMPP transfers are exempt, because RMPP has its own window.
bool is_flow_controlled(const MadLayer::Agent& sender, const GuestPacket& request) {
  const uint8_t mgmt_class = request.mad.header().mgmt_class;
  return sender.max_outstanding != 0 && request.timeout > 0ms &&
         !(sender.uses_rmpp && request.mad.is_rmpp()) &&
         (mgmt_class == UMAD_CLASS_SUBN_ADM || mgmt_class == UMAD_CLASS_CM ||
          is_smp_class(mgmt_class));
}

}  // namespace

void MadLayer::set_link(Link& link) {
  link_ = &link;
  for (const auto& [hi_tid, ref] : agents_) {
    if (ref.get_agent().registration.methods) link.listen(ref.get_agent().registration);
  }
}

int MadLayer::add_agent(File& file, const Registration& registration, bool uses_rmpp) {
  if (!is_valid(registration, uses_rmpp)) return -EINVAL;
  const auto free_slot =
      std::ranges::find_if(file.agents, [](const auto& agent) { return !agent; });
  if (free_slot == file.agents.end() || agents_.size() >= UINT16_MAX) return -ENOMEM;
  if (registration.methods) {
    for (const auto& [hi_tid, ref] : agents_) {
      if (ref.get_agent().registration.overlaps(registration)) return -EINVAL;
    }
    if (!link_->listen(registration)) return -EINVAL;
  }
  do {
    ++last_hi_tid_;
  } while (last_hi_tid_ == 0 || agents_.contains(last_hi_tid_));
  *free_slot = Agent{registration, uses_rmpp, last_hi_tid_,
                     link_->get_max_outstanding(registration.agent_key.mgmt_class)};
  const auto agent = static_cast<uint32_t>(free_slot - file.agents.begin());
  agents_[last_hi_tid_] = {&file, agent};
  return static_cast<int>(agent);
}

int MadLayer::remove_agent(File& file, uint32_t agent) {
  if (agent >= kMaxAgents || !file.agents[agent]) return -EINVAL;
  const Agent removed_agent = *std::exchange(file.agents[agent], std::nullopt);
  agents_.erase(removed_agent.hi_tid);
  for (auto it = requests_.begin(); it != requests_.end();) {
    const AgentRef& sender = it->second.sender;
    it = sender.file == &file && sender.agent == agent ? requests_.erase(it) : std::next(it);
  }
  if (removed_agent.registration.methods) link_->stop_listening(removed_agent.registration);
  return 0;
}

void MadLayer::close(File& file) {
  for (uint32_t agent = 0; agent < kMaxAgents; ++agent) remove_agent(file, agent);
}

int MadLayer::send(File& file, uint32_t agent, GuestPacket& packet, uint32_t retry_count,
                   Time now) {
  if (agent >= kMaxAgents || !file.agents[agent]) return -EIO;
  Agent& sender = *file.agents[agent];
  Mad& mad = packet.mad;
  if (mad.size() < sizeof(RmppMad)) return -EINVAL;
  if (sender.uses_rmpp && mad.is_rmpp()) {
    mad.write_rmpp_header();
  } else if (mad.size() > kMadSize) {
    return -EINVAL;
  } else {
    mad.resize(kMadSize);
  }

  MadHeader& header = mad.header();
  if (mad.size() > kMadSize && link_->imitates_kernel_rmpp() &&
      cannot_receive_acks(sender.registration, mad))
    return 0;
  if (header.is_response()) return -link_->send(packet);
  header.tid = Tid(uint64_t{sender.hi_tid} << 32 | get_low_half(header.tid));
  const uint64_t key = make_request_key(header);
  if (requests_.contains(key)) return -EINVAL;
  const bool is_limited = is_flow_controlled(sender, packet);
  const bool must_wait = is_limited && sender.outstanding_count >= sender.max_outstanding;
  if (const int error = must_wait ? 0 : link_->send(packet)) return -error;
  if (packet.timeout <= 0ms) return 0;
  auto entry =
      requests_.try_emplace(key, AgentRef{&file, agent}, retry_count, is_limited, packet).first;
  if (must_wait) {
    sender.backlog.push_back(key);
  } else {
    start_timeout(entry.value(), now);
    if (is_limited) ++sender.outstanding_count;
  }
  return 0;
}

// Erases the request, and sends the first request in its agent's backlog.
void MadLayer::end_request(uint64_t key) {
  const Request& request = requests_.at(key);
  Agent* const sender = request.is_limited ? &request.sender.get_agent() : nullptr;
  requests_.erase(key);
  if (sender == nullptr) return;
  if (sender->backlog.empty()) {
    --sender->outstanding_count;
    return;
  }
  Request& next = requests_.at(sender->backlog.front());
  sender->backlog.pop_front();
  start_timeout(next, Clock::now());
  link_->send(next.packet);
}

void MadLayer::discard_requests() {
  requests_.clear();
  for (const auto& [hi_tid, ref] : agents_) {
    ref.get_agent().outstanding_count = 0;
    ref.get_agent().backlog.clear();
  }
}

void MadLayer::deliver_packet(AgentRef recipient, int status, GuestPacket& packet) {
  auto& queue = recipient.file->queue;
  if (queue.size() >= kMaxQueued) return;
  if (queue.full()) queue.set_capacity(std::min(2 * queue.size() + 1, kMaxQueued));
  // As in the kernel, an agent without RMPP receives only the first segment.
  if (status == 0 && !(recipient.get_agent().uses_rmpp && packet.mad.is_rmpp()))
    packet.mad.resize(kMadSize);
  queue.push_back({recipient.agent, status, std::move(packet)});
}

void MadLayer::on_response(GuestPacket& packet) {
  const auto it = requests_.find(make_request_key(packet.mad.header()));
  if (it == requests_.end() || it->second.deadline == kNever) return;
  const GuestAddress& request_address = it->second.packet.address;
  const bool has_grh = request_address.peer.has_grh != 0;
  if (has_grh != (packet.address.peer.has_grh != 0)) return;
  if (has_grh && request_address.gid_index != packet.address.gid_index) return;
  deliver_packet(it->second.sender, link_->get_umad_status(packet.mad.header()), packet);
  end_request(it->first);
}

void MadLayer::on_receive(GuestPacket& packet) {
  const MadHeader& header = packet.mad.header();
  if (header.is_response()) return on_response(packet);
  for (const auto& [hi_tid, ref] : agents_) {
    if (ref.get_agent().registration.matches(packet.mad)) return deliver_packet(ref, 0, packet);
  }
  if (header.method == UMAD_METHOD_GET || header.method == UMAD_METHOD_SET) {
    packet.mad.convert_to_response(Status::unsupported);
    link_->send(packet);
  }
}

void MadLayer::start_timeout(Request& request, Time now) {
  request.deadline = now + request.packet.timeout;
  next_deadline_ = std::min(next_deadline_, request.deadline);
}

void MadLayer::run_expired_timers(Time now) {
  if (now < next_deadline_) return;
  next_deadline_ = kNever;
  std::vector<std::pair<Time, uint64_t>> expired;
  for (const auto& [key, request] : requests_) {
    if (request.deadline <= now) {
      expired.emplace_back(request.deadline, key);
    } else {
      next_deadline_ = std::min(next_deadline_, request.deadline);
    }
  }
  std::ranges::sort(expired);
  for (const auto& [deadline, key] : expired) {
    Request& request = requests_.at(key);
    if (request.remaining_retries > 0) {
      --request.remaining_retries;
      start_timeout(request, now);
      link_->send(request.packet);
    } else {
      request.packet.mad.resize(sizeof(MadHeader));
      deliver_packet(request.sender, ETIMEDOUT, request.packet);
      end_request(key);
    }
  }
}

}  // namespace madtun
