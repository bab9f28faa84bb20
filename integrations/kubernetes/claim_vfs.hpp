// Creates a VF and a CDI spec for each device of a claim that the kubelet prepares, and removes
// them afterwards.
//
// The key managed_by identifies each VF's claim, so the driver stores nothing itself, and removes
// no other VF. A suspended VF is never deleted, or a tenant could end the suspension by restarting
// its pod.
#pragma once

#include <sys/types.h>

#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "integrations/kubernetes/api_server.hpp"
#include "integrations/kubernetes/claim.hpp"
#include "integrations/kubernetes/devices.hpp"
#include "integrations/kubernetes/log.hpp"
#include "integrations/kubernetes/suspensions.hpp"
#include "mad/time.hpp"
#include "os/files.hpp"

namespace madtun {

// Relative to the library directory.
inline constexpr const char* kIdmapHook = "madtun/madtun-idmap-hook";

struct ClaimVfSettings {
  std::string node, driver_namespace, runtime_dir, state_dir, cdi_dir;
  gid_t group = 0;  // The group of each VF's socket. The claim's containers are added to it.
};

// The file that version 0.3 stored in state_dir for each claim. It is migrated to managed_by.
struct ClaimRecord {
  ClaimId claim;
  Allocation allocation;
  gid_t group = 0;
  MADTUN_FIELDS(claim, allocation, group)
};

AllocatedDevices get_allocated_devices(const ServiceStatus& status);

struct PreparedDevice {
  std::string request, pool, device, cdi_device;
};

// Thread-safe. Every failure throws a message for the pod's events.
class ClaimVfs {
 public:
  ClaimVfs(const ApiServer& api, ClaimVfSettings settings);

  // Returns once all VFs of the claim are active. The kubelet may repeat either call.
  std::vector<PreparedDevice> prepare(const ClaimId& claim, Time deadline);
  void unprepare(const ClaimId& claim);
  // Removes the VFs of claims that the kubelet no longer tracks, and so will never unprepare.
  // Rewrites the CDI specs of the others, which an earlier version may have written.
  void sync_claims();
  // Publishes this node's suspensions, and deletes each resumed VF whose claim is unprepared.
  void sync_suspensions();

  // Migrates any ClaimRecords first, so the result has managed_by for their VFs.
  ServiceStatus get_service_status();

 private:
  std::vector<Allocation> add_claim(const ClaimId& claim);
  // Removes the claim's VFs whose index is `first_index` or above.
  void remove_claim_vfs(const ClaimId& claim, size_t first_index = 0);
  void remove_vf(const ClaimId& claim, const VfStatus& vf);
  void migrate_records();
  void wait_until_active(const std::string& vf, Time deadline) const;
  void write_cdi_spec(const std::string& vf, gid_t group) const;
  Json find_claim(const ClaimId& claim) const;
  std::string get_cdi_path(const std::string& vf) const;

  const ApiServer& api_;
  const ClaimVfSettings settings_;
  DirectoryLock state_lock_;
  // Held from reading a claim until its VF is created or removed, so that changes apply in order.
  std::recursive_mutex mutex_;
  SuspensionLeases leases_;
  std::map<std::string, ClaimRecord> unmigrated_records_;  // By path.
  FailureLog migration_log_{"migrating the claims' records to managed_by"};
};

}  // namespace madtun
