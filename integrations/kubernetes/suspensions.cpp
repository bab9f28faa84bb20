#include "integrations/kubernetes/suspensions.hpp"

#include <nlohmann/json.hpp>

namespace madtun {
namespace {

const std::string kNamespaceLabel = "madtun-suspended-namespace";

[[noreturn]] void throw_suspended(const std::string& tenant, const std::string& vf,
                                  const std::string& node) {
  throw std::runtime_error("namespace " + tenant + " gets no new VF while its vf " + vf +
                           " on node " + node + " is suspended");
}

}  // namespace

SuspensionLeases::SuspensionLeases(const ApiServer& api, const std::string& driver_namespace,
                                   std::string node)
    : api_(api),
      path_("/apis/coordination.k8s.io/v1/namespaces/" + driver_namespace + "/leases"),
      node_(std::move(node)) {}

void SuspensionLeases::publish(const SuspendedVfs& vfs) {
  if (published_ == vfs) return;
  published_.reset();
  SuspendedVfs missing = vfs;
  const Json leases = api_.get(path_ + "?labelSelector=" + kNamespaceLabel);
  for (const Json& lease : leases.at("items")) {
    if (lease.at("spec").value("holderIdentity", "") != node_) continue;
    const auto name = lease.at("metadata").at("name").get<std::string>();
    if (missing.erase(name) == 0) api_.send("DELETE", path_ + "/" + name, Json());
  }
  for (const auto& [vf, tenant] : missing) {
    Json lease;
    lease["metadata"]["name"] = vf;
    lease["metadata"]["labels"][kNamespaceLabel] = tenant;
    lease["spec"]["holderIdentity"] = node_;
    api_.send("POST", path_, lease);
  }
  published_ = vfs;
}

void SuspensionLeases::require_none(const std::string& tenant,
                                    const SuspendedVfs& local_vfs) const {
  for (const auto& [vf, vf_tenant] : local_vfs) {
    if (vf_tenant == tenant) throw_suspended(tenant, vf, node_);
  }
  const Json leases = api_.get(path_ + "?labelSelector=" + kNamespaceLabel + "%3D" + tenant);
  for (const Json& lease : leases.at("items")) {
    const std::string node = lease.at("spec").value("holderIdentity", "");
    if (node == node_) continue;  // `local_vfs` is more recent.
    throw_suspended(tenant, lease.at("metadata").at("name").get<std::string>(), node);
  }
}

}  // namespace madtun
