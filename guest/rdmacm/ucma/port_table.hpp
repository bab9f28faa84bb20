// The port numbers that this process has bound.
//
// Only the router has the ports of the VF's other processes, so a port that can be listened on is
// also claimed there. A claim costs a round trip. The ephemeral port of a connecting id is not
// claimed, because no request is routed by it. A port that is bound with REUSEADDR is shared until
// one id listens on it. Each VF has port numbers of its own, and a wildcard binds a port on all.
#pragma once

#include <unordered_map>
#include <vector>

#include "guest/rdmacm/ucma/host.hpp"

namespace madtun::rdmacm {

enum class BindMode : uint8_t { exclusive, reusable, ephemeral };

inline constexpr uint8_t kAllFamilies = ServiceClaim::kIpv4 | ServiceClaim::kIpv6;

struct Binding {
  ServiceClaim claim;
  VfHost* vf = nullptr;  // Null for all VFs.

  bool overlaps(const Binding& other) const {
    return claim.overlaps(other.claim) && (vf == nullptr || other.vf == nullptr || vf == other.vf);
  }
  bool operator==(const Binding&) const = default;
};

class PortTable {
 public:
  explicit PortTable(Host& host) : host_(host) {}

  void add_vf(VfHost& vf) { vfs_.push_back(&vf); }

  // bind() and listen() return zero or an errno. If the port in `binding.claim.service_id` is zero,
  // bind() replaces it with a free port.
  int bind(Binding& binding, BindMode mode);
  int listen(const Binding& binding, uint32_t listener);
  void release(const Binding& binding);
  // Claims the wildcard ports that `vf` has refused because it lacked `rdma_cm`.
  void claim_wildcards(VfHost& vf);
  // Claims an address that no VF has, so that the refusal appears in the service's trace.
  void report_foreign_address(const ServiceClaim& claim);

  std::optional<uint32_t> find_listener(const Binding& requested) const;
  size_t count_entries() const { return entries_.size(); }

 private:
  // Ids with the same binding share one Entry, so a port has at most one Entry for each address.
  struct Entry {
    Binding binding;
    bool is_shared = false;
    std::vector<VfHost*> claiming_vfs;  // Empty unless the port is claimed.
    size_t user_count = 1;
    std::optional<uint32_t> listener;
  };
  using Entries = std::unordered_multimap<uint64_t, Entry>;

  Entries::iterator find(const Binding& binding);
  int claim(Entry& entry);
  static void release_claims(Entry& entry);
  int add(const Binding& binding, bool is_shared, bool must_claim);
  int bind_free_port(Binding& binding, BindMode mode);

  Host& host_;
  std::vector<VfHost*> vfs_;
  Entries entries_;  // By service ID.
};

}  // namespace madtun::rdmacm
