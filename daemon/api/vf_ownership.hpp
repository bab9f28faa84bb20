// The fields of a VfStatus that come from the configuration, and so exist for an invalid VF too.
#pragma once

#include <string_view>
#include <unordered_map>

#include "config/config.hpp"
#include "control/messages.hpp"

namespace madtun {

// Sets `managed_by` and `suspended` in each of `statuses`.
void fill_ownership(const Config& config, auto&& statuses) {
  std::unordered_map<std::string_view, std::string_view> managers;
  for (const VfConfig& vf : config.vfs) {
    if (!vf.managed_by.empty()) managers.emplace(vf.policy.name, vf.managed_by);
  }
  for (const StoredVf& vf : config.stored) {
    const auto setting = vf.settings.find("managed_by");
    if (setting != vf.settings.end()) managers.emplace(vf.name, setting->second);
  }
  for (VfStatus& status : statuses) {
    const auto manager = managers.find(status.name);
    if (manager != managers.end()) status.managed_by = manager->second;
    status.suspended = config.suspended.contains(status.name);
  }
}

}  // namespace madtun
