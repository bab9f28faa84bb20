#include "integrations/kubernetes/slices.hpp"

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <vector>

#include "integrations/kubernetes/devices.hpp"
#include "integrations/kubernetes/log.hpp"
#include "mad/time.hpp"

namespace madtun {
namespace {

constexpr size_t kMaxDevicesInSlice = 128;  // The API's limit.
const std::string kSlicesPath = kResourceApi + "/resourceslices";

std::vector<Json> split_into_slices(const Json& devices) {
  std::vector<Json> parts;
  for (const Json& device : devices) {
    if (parts.empty() || parts.back().size() == kMaxDevicesInSlice) parts.emplace_back();
    parts.back().push_back(device);
  }
  return parts;
}

// The scheduler uses a pool only if all its slices have the newest generation, and none is missing.
bool is_published(const std::vector<Json>& parts, const Json& slices) {
  const auto has_slice = [&](const Json& part) {
    return std::any_of(slices.begin(), slices.end(), [&](const Json& slice) {
      const Json& spec = slice.at("spec");
      // Unlike ==, a diff ignores the order of an object's members.
      return Json::diff(spec.value("devices", Json()), part).empty() &&
             spec.at("pool") == slices.front().at("spec").at("pool") &&
             spec.at("pool").at("resourceSliceCount") == parts.size();
    });
  };
  return slices.size() == parts.size() && std::ranges::all_of(parts, has_slice);
}

std::string get_slice_path(const Json& slice) {
  return kSlicesPath + "/" + slice.at("metadata").at("name").get<std::string>();
}

}  // namespace

Slices::Slices(const ApiServer& api, std::string node)
    : api_(api),
      node_(std::move(node)),
      list_(kSlicesPath + "?fieldSelector=spec.driver=" + kDriverName + ",spec.nodeName=" + node_),
      watcher_([this](const std::stop_token& stop) { watch(stop); }) {}

void Slices::publish(const Json& devices) {
  if (!slices_changed_.exchange(false) && devices == published_) return;
  published_ = nullptr;
  replace_slices(devices);
  published_ = devices;
}

void Slices::replace_slices(const Json& devices) const {
  const std::vector<Json> parts = split_into_slices(devices);
  const Json slices = api_.get(list_).at("items");
  if (is_published(parts, slices)) return;

  int64_t generation = 0;
  for (const Json& slice : slices) {
    generation = std::max(generation, slice.at("spec").at("pool").at("generation").get<int64_t>());
  }
  const Json pool{
      {"name", node_}, {"generation", generation + 1}, {"resourceSliceCount", parts.size()}};
  // With the node as their owner, the slices are garbage-collected when the node is deleted.
  const Json owner{{"apiVersion", "v1"},
                   {"kind", "Node"},
                   {"name", node_},
                   {"uid", api_.get("/api/v1/nodes/" + node_).at("metadata").at("uid")}};
  for (size_t index = 0; index < parts.size(); ++index) {
    const bool exists = index < slices.size();
    Json slice = exists ? slices[index] : Json{{"metadata", {{"generateName", "madtun-"}}}};
    slice["metadata"]["ownerReferences"] = Json::array({owner});
    slice["spec"] = {
        {"driver", kDriverName}, {"nodeName", node_}, {"pool", pool}, {"devices", parts[index]}};
    api_.send(exists ? "PUT" : "POST", exists ? get_slice_path(slice) : kSlicesPath, slice);
  }
  for (size_t index = parts.size(); index < slices.size(); ++index) {
    api_.send("DELETE", get_slice_path(slices[index]), Json());
  }
  log_line("the node offers " + std::to_string(devices.size()) + " devices");
}

void Slices::watch(const std::stop_token& stop) {
  constexpr Duration kRetryDelay = 5s;
  const auto on_change = [this] { slices_changed_ = true; };
  FailureLog failures("watching the ResourceSlices");
  std::mutex mutex;
  std::unique_lock lock(mutex);
  while (!stop.stop_requested()) {
    failures.attempt([&] { api_.watch(list_, on_change, stop); });
    std::condition_variable_any().wait_for(lock, stop, kRetryDelay, [] { return false; });
  }
}

}  // namespace madtun
