#include "integrations/kubernetes/claim_vfs.hpp"

#include <algorithm>
#include <filesystem>
#include <thread>

#include "control/cdi.hpp"
#include "control/client.hpp"
#include "integrations/kubernetes/log.hpp"

namespace madtun {
namespace {

// Not "madtun/vf", since the service's own spec may have a device of that kind for the same VF.
const std::string kClaimCdiKind = "madtun/claim";
constexpr size_t kMaxFileSize = 65536;  // Of a ClaimRecord or a CDI spec.

template <class Request>
typename Request::Reply send_service_request(const std::string& runtime_dir,
                                             const Request& request) {
  return parse_message<typename Request::Reply>(ControlClient(runtime_dir, request).read_result());
}

// Returns null if there is no such VF.
const VfStatus* find_vf(const ServiceStatus& status, const std::string& vf) {
  const auto it = std::ranges::find(status.vfs, vf, &VfStatus::name);
  return it == status.vfs.end() ? nullptr : &*it;
}

std::optional<ManagedClaim> get_managed_claim(const VfStatus& vf) {
  return parse_managed_claim(vf.name, vf.managed_by.value_or(""));
}

SuspendedVfs get_suspended_vfs(const ServiceStatus& status) {
  SuspendedVfs vfs;
  for (const VfStatus& vf : status.vfs) {
    const auto managed = get_managed_claim(vf);
    if (managed && vf.suspended) vfs[vf.name] = managed->claim.namespace_;
  }
  return vfs;
}

void set_managed_by(const std::string& runtime_dir, const std::string& vf,
                    const ManagedClaim& managed) {
  VfSetRequest request{.vf = vf};
  request.settings["managed_by"] = managed.to_string();
  send_service_request(runtime_dir, request);
}

VfAddRequest make_add_request(const ClaimId& claim, size_t index, const Allocation& allocation,
                              gid_t group, const ServiceStatus& status) {
  const DeviceKind kind = parse_device_name(allocation.device);
  const auto port = std::ranges::find(status.ports, kind.port_guid, &PortStatus::guid);
  if (port == status.ports.end()) {
    throw std::runtime_error("madtund no longer has the port " + to_string(kind.port_guid));
  }
  VfAddRequest request{get_vf_name(claim, index), allocation.keys};
  request.settings["port"] = port->name;
  request.settings["guid"] = kind.is_shared ? "shared" : to_string(derive_guid(claim, index));
  request.settings["owner"] = ":" + std::to_string(group);
  request.settings["managed_by"] = make_managed_claim(claim, allocation, group).to_string();
  return request;
}

// Gives an existing VF exactly the keys of `desired`. Its guests stay attached, and a suspension
// stays in effect.
Changes replace_keys(const std::string& runtime_dir, const VfAddRequest& desired) {
  VfSetRequest request{.vf = desired.vf, .settings = desired.settings};
  const VfDetails details =
      send_service_request(runtime_dir, VfShowRequest{.vf = desired.vf, .even_set_aside = true});
  for (const auto& entry : details.asked.items()) {
    if (desired.settings.contains(entry.key())) continue;
    request.unset += (request.unset.empty() ? "" : ",") + entry.key();
  }
  return send_service_request(runtime_dir, request);
}

}  // namespace

AllocatedDevices get_allocated_devices(const ServiceStatus& status) {
  AllocatedDevices allocated;
  for (const VfStatus& vf : status.vfs) {
    const auto managed = get_managed_claim(vf);
    if (managed && !managed->device.empty()) allocated[vf.name] = managed->device;
  }
  return allocated;
}

ClaimVfs::ClaimVfs(const ApiServer& api, ClaimVfSettings settings)
    : api_(api),
      settings_(std::move(settings)),
      state_lock_(settings_.state_dir, 0700, "madtun-dra"),
      leases_(api, settings_.driver_namespace, settings_.node) {
  make_directories(settings_.cdi_dir);
  for (const auto& file : std::filesystem::directory_iterator(settings_.state_dir)) {
    if (file.path().extension() != ".json") continue;
    FailureLog("reading " + file.path().string()).attempt([&] {
      const std::string text = read_file(file.path(), kMaxFileSize).value();
      unmigrated_records_.emplace(file.path(), parse_message<ClaimRecord>(Json::parse(text)));
    });
  }
}

// A VF that does not become active is not deleted, since another pod of the claim may be using it.
std::vector<PreparedDevice> ClaimVfs::prepare(const ClaimId& claim, Time deadline) {
  std::vector<PreparedDevice> devices;
  for (const Allocation& allocation : add_claim(claim)) {
    const std::string vf = get_vf_name(claim, devices.size());
    wait_until_active(vf, deadline);
    devices.push_back(
        {allocation.request, settings_.node, allocation.device, kClaimCdiKind + "=" + vf});
  }
  return devices;
}

// The Leases are updated first, since the pod's replacement may be waiting for this call.
void ClaimVfs::unprepare(const ClaimId& claim) {
  const std::scoped_lock lock(mutex_);
  if (const SuspendedVfs vfs = get_suspended_vfs(get_service_status()); !vfs.empty()) {
    leases_.publish(vfs);
  }
  remove_claim_vfs(claim);
}

void ClaimVfs::sync_claims() {
  for (const VfStatus& vf : get_service_status().vfs) {
    const auto managed = get_managed_claim(vf);
    if (!managed) continue;
    const std::scoped_lock lock(mutex_);
    const ClaimId& claim = managed->claim;
    if (!is_in_use(find_claim(claim), claim, settings_.node)) {
      remove_claim_vfs(claim);
    } else if (const auto spec = read_file(get_cdi_path(vf.name), kMaxFileSize)) {
      // The socket has the group of the old spec, even if --group has changed since.
      write_cdi_spec(vf.name,
                     Json::parse(*spec)
                         .at(Json::json_pointer("/devices/0/containerEdits/additionalGids/0"))
                         .get<gid_t>());
    }
  }
}

void ClaimVfs::sync_suspensions() {
  const std::scoped_lock lock(mutex_);
  const ServiceStatus status = get_service_status();
  for (const VfStatus& vf : status.vfs) {
    const auto managed = get_managed_claim(vf);
    if (managed && managed->device.empty() && !vf.suspended) remove_vf(managed->claim, vf);
  }
  leases_.publish(get_suspended_vfs(status));
}

ServiceStatus ClaimVfs::get_service_status() {
  const std::scoped_lock lock(mutex_);
  if (!unmigrated_records_.empty()) migration_log_.attempt([&] { migrate_records(); });
  return send_service_request(settings_.runtime_dir, StatusRequest());
}

std::vector<Allocation> ClaimVfs::add_claim(const ClaimId& claim) {
  const std::scoped_lock lock(mutex_);
  const auto find_config_map = [&](const std::string& name) {
    return api_.find("/api/v1/namespaces/" + settings_.driver_namespace + "/configmaps/" + name);
  };
  std::vector<Allocation> allocations =
      parse_allocations(find_claim(claim), claim, settings_.node, find_config_map);
  // A claim that was released and reallocated between two calls must not keep its old VFs or keys.
  remove_claim_vfs(claim, allocations.size());
  const ServiceStatus status = get_service_status();
  for (size_t index = 0; index < allocations.size(); ++index) {
    const Allocation& allocation = allocations[index];
    const std::string vf = get_vf_name(claim, index);
    const VfStatus* const existing = find_vf(status, vf);
    if (existing == nullptr) leases_.require_none(claim.namespace_, get_suspended_vfs(status));
    if (existing == nullptr ||
        existing->managed_by !=
            make_managed_claim(claim, allocation, settings_.group).to_string()) {
      const VfAddRequest request =
          make_add_request(claim, index, allocation, settings_.group, status);
      const Changes changes = existing == nullptr
                                  ? send_service_request(settings_.runtime_dir, request)
                                  : replace_keys(settings_.runtime_dir, request);
      log_line("claim " + claim.to_string() +
               (existing == nullptr ? ": added vf " : ": changed vf ") + vf + " for " +
               allocation.device);
      for (const std::string& warning : changes.warnings) log_line("warning: " + warning);
    }
    write_cdi_spec(vf, settings_.group);
  }
  return allocations;
}

void ClaimVfs::remove_claim_vfs(const ClaimId& claim, size_t first_index) {
  const ServiceStatus status = get_service_status();
  for (size_t index = first_index; index < kMaxClaimVfs; ++index) {
    const std::string name = get_vf_name(claim, index);
    remove_file(get_cdi_path(name));
    if (const VfStatus* const vf = find_vf(status, name)) remove_vf(claim, *vf);
  }
}

void ClaimVfs::remove_vf(const ClaimId& claim, const VfStatus& vf) {
  if (!vf.suspended) {
    send_service_request(settings_.runtime_dir, VfDelRequest{vf.name});
    log_line("claim " + claim.to_string() + ": deleted vf " + vf.name);
  } else if (const ManagedClaim unprepared = make_managed_claim(claim, {}, 0);
             vf.managed_by != unprepared.to_string()) {
    set_managed_by(settings_.runtime_dir, vf.name, unprepared);
    log_line("claim " + claim.to_string() + ": vf " + vf.name + " stays until it is resumed");
  }
}

// A record is removed only after its VF has managed_by, so a failure is retried. One record's
// failure does not delay the others.
void ClaimVfs::migrate_records() {
  const ServiceStatus status = send_service_request(settings_.runtime_dir, StatusRequest());
  std::string errors;
  std::erase_if(unmigrated_records_, [&](const auto& entry) {
    const auto& [path, record] = entry;
    try {
      const std::string name = get_vf_name(record.claim, 0);
      if (const VfStatus* const vf = find_vf(status, name); vf == nullptr) {
        remove_file(get_cdi_path(name));
      } else if (!vf->managed_by) {
        set_managed_by(settings_.runtime_dir, name,
                       make_managed_claim(record.claim, record.allocation, record.group));
      }
      remove_file(path);
      return true;
    } catch (const std::runtime_error& error) {
      errors += (errors.empty() ? "" : "; ") + path + ": " + error.what();
      return false;
    }
  });
  if (!errors.empty()) throw std::runtime_error(errors);
}

void ClaimVfs::wait_until_active(const std::string& vf, Time deadline) const {
  constexpr Duration kPollInterval = 100ms;
  for (;; std::this_thread::sleep_for(kPollInterval)) {
    const VfDetails details = send_service_request(settings_.runtime_dir,
                                                   VfShowRequest{.vf = vf, .even_set_aside = true});
    if (details.state == "active") return;
    if (Clock::now() >= deadline) {
      throw std::runtime_error("vf " + vf + " is still " + details.format_state());
    }
  }
}

void ClaimVfs::write_cdi_spec(const std::string& vf, gid_t group) const {
  std::vector<std::string> warnings;
  Json spec = make_cdi_spec(settings_.runtime_dir, {{.name = vf}}, warnings);
  for (const std::string& warning : warnings) log_line("warning: " + warning);
  spec["kind"] = kClaimCdiKind;
  spec["cdiVersion"] = "0.7.0";  // The first with additionalGids.
  Json& edits = spec.at("devices").at(0).at("containerEdits");
  edits["additionalGids"].push_back(group);
  const std::string hook = find_guest_library(kIdmapHook);
  const auto get_directory = [&](const std::string& runtime_dir) {
    return std::filesystem::absolute(get_vf_socket_path(runtime_dir, vf)).parent_path().string();
  };
  edits["hooks"] +=
      Json{{"hookName", "createRuntime"},
           {"path", hook},
           {"args", Json::array({hook, get_directory(settings_.runtime_dir),
                                 get_directory(kDefaultRuntimeDir), std::to_string(group)})}};
  replace_file(get_cdi_path(vf), spec.dump(2) + "\n", 0644);
}

Json ClaimVfs::find_claim(const ClaimId& claim) const {
  return api_.find(kResourceApi + "/namespaces/" + claim.namespace_ + "/resourceclaims/" +
                   claim.name);
}

std::string ClaimVfs::get_cdi_path(const std::string& vf) const {
  return settings_.cdi_dir + "/madtun-" + vf + ".json";
}

}  // namespace madtun
