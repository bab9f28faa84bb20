// The gRPC server through which the kubelet registers the driver and prepares claims.
#pragma once

#include <memory>
#include <string>

namespace madtun {

class ClaimVfs;

// Handles requests on gRPC's threads until it is destroyed.
class KubeletPlugin {
 public:
  KubeletPlugin(const std::string& socket, ClaimVfs& vfs);
  ~KubeletPlugin();

 private:
  struct Services;  // It keeps gRPC's headers in one file.
  std::unique_ptr<Services> services_;
};

}  // namespace madtun
