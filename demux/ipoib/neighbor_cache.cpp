#include "demux/ipoib/neighbor_cache.hpp"

#include <algorithm>

namespace madtun {

void record_resolution_failure(const Context& context, Vf& vf, AttachmentId attachment,
                               const Gid& address, Reason reason) {
  if (attachment == AttachmentId::none) return;
  Mad request = make_cm_message(UMAD_CM_ATTR_REQ, {}, {});
  const Pkey pkey = vf.view.ip_interface.pkey;
  request.view<CmReq>().pkey = pkey;
  request.view<CmReq>().primary.remote_gid = address;
  context.record_event({.direction = Direction::out,
                        .mad = &request,
                        .vf = &vf,
                        .peer = {.has_grh = 1, .gid = address},
                        .guest = Event::Side{.pkey = pkey},
                        .verdict = drop(reason),
                        .attachment = attachment});
}

NeighborCache::Entry::Entry(NeighborCache& owner, Vf& requesting_vf, const Gid& requested_address)
    : Timer(owner.context_.timers),
      cache(owner),
      vf(requesting_vf),
      address(requested_address),
      lease(vf.memory, kEntryBytes) {}

std::optional<AddressResolution> NeighborCache::resolve_address(Vf& vf, AttachmentId attachment,
                                                                const Gid& address) {
  auto it = entries_.find({address, vf.id});
  if (it == entries_.end()) {
    size_t& unresolved_count = requesters_[vf.id].unresolved_count;
    const Reason refusal = unresolved_count >= kMaxUnresolved      ? Reason::too_many_unresolved
                           : !vf.memory->can_allocate(kEntryBytes) ? Reason::over_memory_budget
                                                                   : Reason::none;
    if (refusal != Reason::none) {
      record_resolution_failure(context_, vf, attachment, address, refusal);
      return {{address, {}, ResolveResult::no_capacity}};
    }
    ++unresolved_count;
    it = entries_.try_emplace({address, vf.id}, *this, vf, address).first;
    it->second.set(context_.now);
  }
  Entry& entry = it->second;
  if (entry.gid) return {{address, entry.gid, ResolveResult::resolved}};
  if (!std::ranges::contains(entry.waiters, attachment)) entry.waiters.push_back(attachment);
  entry.lease.resize(kEntryBytes + entry.waiters.capacity() * sizeof attachment);
  return std::nullopt;
}

void NeighborCache::advance_entry(Entry& entry) {
  if (!entry.gid && entry.attempt_count < std::size(kTimeouts)) {
    entry.is_send_time_reserved = !entry.is_send_time_reserved;
    if (entry.is_send_time_reserved)
      return entry.set(requesters_.at(entry.vf.id).pacer.reserve_send_time(context_.now));
    link_.send_solicitation(entry.address);
    return entry.set(context_.now + kTimeouts[entry.attempt_count++]);
  }
  if (!entry.gid) {
    record_resolution_failure(context_, entry.vf, std::ranges::max(entry.waiters), entry.address,
                              Reason::no_neighbor);
    notify_waiters(entry, ResolveResult::no_response);
  }
  entries_.erase({entry.address, entry.vf.id});
}

void NeighborCache::notify_waiters(Entry& entry, ResolveResult result) {
  --requesters_.at(entry.vf.id).unresolved_count;
  for (const AttachmentId attachment : std::exchange(entry.waiters, {}))
    delegate_.send_resolution(attachment, {entry.address, entry.gid, result});
  entry.lease.resize(kEntryBytes);
}

void NeighborCache::update_entries(const Gid& address, const Gid& gid) {
  for (auto it = entries_.lower_bound({address, VfId::none});
       it != entries_.end() && it->first.first == address; ++it) {
    Entry& entry = it->second;
    if (!std::exchange(entry.gid, gid)) notify_waiters(entry, ResolveResult::resolved);
    entry.set(context_.now + kLifetime);
  }
}

void NeighborCache::remove_vf(VfId vf) {
  if (!requesters_.contains(vf)) return;
  for (auto it = entries_.begin(); it != entries_.end();) {
    Entry& entry = it->second;
    if (entry.vf.id == vf && !entry.gid) notify_waiters(entry, ResolveResult::unavailable);
    it = entry.vf.id == vf ? entries_.erase(it) : std::next(it);
  }
  requesters_.erase(vf);
}

}  // namespace madtun
