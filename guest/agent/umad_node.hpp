// /dev/infiniband/umadN through CUSE, for programs that run with no preload.
//
// It implements the kernel's interface with the guest library: each open of the node opens a port
// with the libibumad API, on the agent's socket for its VF. Those calls block until that VF's
// thread responds, so the node runs in a separate thread.
#pragma once

#include <memory>
#include <string>
#include <thread>

#include "os/fd.hpp"

namespace madtun {

class UmadNode {
 public:
  // Returns once the node exists.
  UmadNode(const std::string& name, const std::string& socket);
  ~UmadNode();

 private:
  struct Server;

  std::unique_ptr<Server> server_;
  EventFd stop_;
  std::thread thread_;
};

}  // namespace madtun
