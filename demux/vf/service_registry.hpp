// The guest processes that run their own CM, and the service IDs that they have claimed.
//
// A process is identified by the CmProcessId in its hello message and not by its attachment, so it
// recovers its connections and memberships after a restart of the service. The ID is local to its
// VF.
//
// Limits: kMaxClaims per VF, and the VF's memory account. A claim is removed with its process.
#pragma once

#include <tsl/robin_map.h>

#include <map>
#include <vector>

#include "demux/vf/vf.hpp"
#include "mad/lookup.hpp"
#include "mad/rdma_cm.hpp"

namespace madtun {

class ServiceRegistry {
 public:
  static constexpr size_t kMaxClaims = 1024;
  // After a restart of the service, a process that has not attached within this time has ended.
  static constexpr Duration kReattachTimeout = 60s;

  // If `process` is already registered, it has reattached before the close of its previous tunnel
  // was detected. The previous attachment and its claims are removed; the connections remain.
  void add_process(const Vf& vf, AttachmentId attachment, CmProcessId process);
  void remove_process(VfId vf, AttachmentId attachment);
  void remove_vf(VfId vf);

  // Returns zero if the guest at `attachment` does not run its own CM.
  CmProcessId find_process(AttachmentId attachment) const {
    return get_or_default(by_attachment_, attachment);
  }
  // Returns AttachmentId::none if `process` is not attached. Zero selects the VF's raw listener.
  AttachmentId find_attachment(const Vf& vf, CmProcessId process) const;

  ClaimResult claim_service(const Vf& vf, AttachmentId attachment, const ServiceClaim& claim);
  void release_service(VfId vf, AttachmentId attachment, const ServiceClaim& claim);
  // Returns the owner of a claim that overlaps `claim`, or AttachmentId::none.
  AttachmentId find_claim_owner(VfId vf, const ServiceClaim& claim) const;
  std::vector<ServiceClaim> get_claims(VfId vf) const;

 private:
  struct ClaimEntry {
    ServiceClaim claim;
    AttachmentId attachment;
    MemoryLease lease;
  };
  struct VfEntry {
    std::map<CmProcessId, AttachmentId> attachments;
    std::multimap<uint64_t, ClaimEntry> claims;  // Keyed by service ID.
  };

  // Returns an empty entry for a VF with no registered process.
  const VfEntry& get_vf_entry(VfId vf) const;

  tsl::robin_map<AttachmentId, CmProcessId> by_attachment_;
  std::map<VfId, VfEntry> vfs_;  // Only VFs with a registered process.
};

}  // namespace madtun
