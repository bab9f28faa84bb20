// A client connection on the control socket, as the interface for request handlers.
#pragma once

#include <memory>

#include "control/protocol.hpp"
#include "control/vf_scope.hpp"
#include "os/credentials.hpp"

namespace madtun {

// No method blocks: output that the client has not read yet is queued.
class ControlConnection {
 public:
  virtual ~ControlConnection() = default;

  // Sends the last line, from make_result_line() or make_error_line(), and closes.
  virtual void send_final_line(std::string line) = 0;
  // For a response that another thread sends. Its shutdown() of the socket ends the connection.
  virtual Fd duplicate_socket() const = 0;

  ClientRole role = ClientRole::monitor;
  Credentials credentials;
  VfScope scope;
  std::string body;  // The bytes after the request line.
};

// The control server owns it until the client disconnects, so a deferred handler keeps a weak_ptr.
using ControlConnectionPtr = std::shared_ptr<ControlConnection>;

}  // namespace madtun
