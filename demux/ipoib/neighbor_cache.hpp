// Resolves the IP addresses that guests request, and caches the results.
//
// Each VF has entries of its own, charged to its memory, and only a guest's request creates one, so
// the partition cannot fill the cache. Any message that states an address updates its entries.
//
// Bounds for each VF: kMaxUnresolved addresses, and 1,000 solicitations a second.
#pragma once

#include "demux/ipoib/ipoib_link.hpp"

namespace madtun {

class NeighborCache {
 public:
  static constexpr size_t kMaxUnresolved = 4096;
  static constexpr Duration kLifetime = 30s;
  // The wait after each solicitation. Their sum is below the 2 s that most programs allow, so that
  // the trace has the failure by the time that the program reports it.
  static constexpr Duration kTimeouts[] = {250ms, 500ms, 750ms};

  NeighborCache(const Context& context, IpoibDelegate& delegate, IpoibLink& link)
      : context_(context), delegate_(delegate), link_(link) {}

  // If the result is empty, IpoibDelegate::send_resolution() reports it later: once for each
  // attachment and address, however often it was requested meanwhile.
  std::optional<AddressResolution> resolve_address(Vf& vf, AttachmentId attachment,
                                                   const Gid& address);
  void update_entries(const Gid& address, const Gid& gid);
  // Fails the VF's unresolved addresses, and erases all of its entries.
  void remove_vf(VfId vf);

 private:
  struct Requester {
    size_t unresolved_count = 0;
    Pacer pacer{1ms, 256};
  };

  // Its timer is for the next solicitation, for the timeout of one, or for the expiry of `gid`.
  struct Entry final : Timer {
    Entry(NeighborCache& owner, Vf& requesting_vf, const Gid& requested_address);
    void on_expired() override { cache.advance_entry(*this); }

    NeighborCache& cache;
    Vf& vf;
    const Gid address;
    Gid gid;  // Zero until it is resolved.
    std::vector<AttachmentId> waiters;
    size_t attempt_count = 0;
    bool is_send_time_reserved = false;
    MemoryLease lease;
  };
  static constexpr size_t kEntryBytes = sizeof(Entry) + 128;  // With its map node and timer.

  void advance_entry(Entry& entry);
  void notify_waiters(Entry& entry, ResolveResult result);

  const Context& context_;
  IpoibDelegate& delegate_;
  IpoibLink& link_;
  std::map<std::pair<Gid, VfId>, Entry> entries_;
  std::map<VfId, Requester> requesters_;
};

// Records the failure to resolve `address` as a dropped REQ to it, which is what the guest would
// have sent next. AttachmentId::none is the service itself, whose failures are not recorded.
void record_resolution_failure(const Context& context, Vf& vf, AttachmentId attachment,
                               const Gid& address, Reason reason);

}  // namespace madtun
