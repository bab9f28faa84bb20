// Keeps the node's ResourceSlices equal to the devices that it offers.
//
// It watches them, since the kubelet deletes them at its start and when the driver disconnects.
#pragma once

#include <nlohmann/json.hpp>

#include <atomic>
#include <string>
#include <thread>

#include "integrations/kubernetes/api_server.hpp"

namespace madtun {

class Slices {
 public:
  Slices(const ApiServer& api, std::string node);

  // Sends no request unless `devices` or the slices have changed. Throws on failure.
  void publish(const Json& devices);

 private:
  void replace_slices(const Json& devices) const;
  void watch(const std::stop_token& stop);

  const ApiServer& api_;
  const std::string node_, list_;
  Json published_;  // Null after a failure.
  std::atomic<bool> slices_changed_ = false;
  std::jthread watcher_;
};

}  // namespace madtun
