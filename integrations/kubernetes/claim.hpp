// Reads a ResourceClaim, and decides which VFs it may have.
//
// A tenant writes the claim's spec, which is never read here. The scheduler writes its status, and
// copies there the configuration of the administrator's DeviceClass, marked as the class's. The
// tenant can read that copy, so the class only names a ConfigMap, which has each namespace's keys.
#pragma once

#include <sys/types.h>

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "control/json.hpp"

namespace madtun {

struct ClaimId {
  std::string namespace_, name, uid;
  MADTUN_FIELDS(namespace_, name, uid)

  std::string to_string() const { return namespace_ + "/" + name; }
};

inline constexpr size_t kMaxClaimVfs = 32;  // The API's limit on the devices of a claim.

// `index` is the VF's position among those of its claim, and is below kMaxClaimVfs. Both throw
// unless the UID is a UUID, so the name is safe in a path.
std::string get_vf_name(const ClaimId& id, size_t index);
Guid derive_guid(const ClaimId& id, size_t index);

struct Allocation {
  std::string request, device;
  std::map<std::string, std::string> keys;  // In the format of `madtun vf add`.
  MADTUN_FIELDS(request, device, keys)

  bool operator==(const Allocation&) const = default;
};

// Whether a pod has reserved the claim, and it is allocated a device of `node`. `claim` is the API
// server's object with the claim's name, or null.
bool is_in_use(const Json& claim, const ClaimId& id, const std::string& node);

// Returns the ConfigMap with this name in the driver's namespace, or null.
using ConfigMapFinder = std::function<Json(const std::string& name)>;

// Returns one element for each VF, by index. Throws a message for the pod's events if the claim may
// not have all of them on `node`.
std::vector<Allocation> parse_allocations(const Json& claim, const ClaimId& id,
                                          const std::string& node,
                                          const ConfigMapFinder& find_config_map);

// What the driver stores in a VF's key managed_by, as "kubernetes:NAMESPACE/NAME:DEVICE:CHECKSUM".
// The claim's UID is in the VF's name.
struct ManagedClaim {
  ClaimId claim;
  std::string device;         // Empty if the claim was unprepared while its VF was suspended.
  std::string keys_checksum;  // Of Allocation::keys and the socket's group.

  std::string to_string() const;
};

ManagedClaim make_managed_claim(const ClaimId& id, const Allocation& allocation, gid_t group);
// Returns nullopt if the VF is not the driver's.
std::optional<ManagedClaim> parse_managed_claim(const std::string& vf,
                                                const std::string& managed_by);

}  // namespace madtun
