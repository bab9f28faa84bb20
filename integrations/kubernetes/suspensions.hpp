// Makes a VF's suspension known to the whole cluster.
//
// A pod's replacement has a new claim, and may run on another node. So each suspended VF has a
// Lease in the driver's namespace, labelled with its claim's namespace, and no node creates a VF
// for a namespace that has such a Lease.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "integrations/kubernetes/api_server.hpp"

namespace madtun {

using SuspendedVfs = std::map<std::string, std::string>;  // VF name to its claim's namespace.

// Not thread-safe.
class SuspensionLeases {
 public:
  SuspensionLeases(const ApiServer& api, const std::string& driver_namespace, std::string node);

  // Makes this node's Leases match `vfs`. Sends no request if `vfs` is unchanged.
  void publish(const SuspendedVfs& vfs);
  // Throws a message for the pod's events if `tenant` has a suspended VF: one of `local_vfs`, or
  // one on another node.
  void require_none(const std::string& tenant, const SuspendedVfs& local_vfs) const;

 private:
  const ApiServer& api_;
  std::string path_, node_;
  std::optional<SuspendedVfs> published_;  // Null if the Leases must be read again.
};

}  // namespace madtun
