// A thread-safe client of the Kubernetes API server. Every failure throws.
#pragma once

#include <functional>
#include <stop_token>
#include <string>

#include "control/protocol.hpp"

namespace madtun {

inline const std::string kResourceApi = "/apis/resource.k8s.io/v1";

class ApiServer {
 public:
  // `credentials` is a directory with ca.crt and token, as a pod has for its service account.
  ApiServer(std::string url, std::string credentials);

  Json send(const std::string& method, const std::string& path, const Json& body) const;
  Json get(const std::string& path) const;
  // Null if there is no such object.
  Json find(const std::string& path) const;

  // Calls `on_change` when the watch starts, and each time the list may have changed. Returns when
  // the server ends the watch or `stop` is requested. `list` is a path with a query string.
  void watch(const std::string& list, const std::function<void()>& on_change,
             const std::stop_token& stop) const;

 private:
  class Transfer;

  std::string url_, credentials_;
};

}  // namespace madtun
