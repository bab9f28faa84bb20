// One libibumad descriptor, and the agents registered on it.
#pragma once

#include <vector>

#include "sqp/wire.hpp"

namespace madtun {

// The receiver of an RMPP message acknowledges it with the method's response bit inverted. So the
// ACKs of a response look like requests, and the kernel gives them to the agent that listens for
// the class. Only that agent can send such a response past its first segment.
inline bool needs_listening_agent(const Mad& mad) {
  return mad.header().is_response() && mad.is_rmpp();
}

class UmadFile {
 public:
  explicit UmadFile(const PortName& name);
  UmadFile(const UmadFile&) = delete;
  UmadFile& operator=(const UmadFile&) = delete;
  ~UmadFile();

  int get_fd() const { return fd_; }
  // False if another library implements libibumad's API, as for a simulated port.
  bool is_kernel_device() const;

  // Tests whether the port has the special QP `qp`, by registering an agent on it.
  bool has_qp(uint32_t qp);
  // Replaces this descriptor's registration. If another program has registered one of the methods,
  // returns false and keeps the old registration.
  bool listen(const Registration& registration);
  // Returns false, with errno set, if the kernel rejects the MAD.
  bool send(const WireAddress& address, const Mad& mad, Milliseconds timeout);
  // Sends only the first segment of an RMPP message, without starting a transfer in the kernel.
  bool send_first_segment(const WireAddress& address, Mad mad);
  // Returns false if no packet is pending. Throws if the descriptor has failed.
  bool receive(WirePacket& packet);

 private:
  struct SmpAgent {
    int id;
    size_t outstanding_count = 0;  // Its requests that await a response.
  };

  int add_agent(const Registration& registration) const;
  int select_smp_agent();
  SmpAgent* find_smp_agent(int id);
  int select_sending_agent(uint8_t mgmt_class);
  bool send_via_agent(int agent, const WireAddress& address, Bytes bytes, Milliseconds timeout);
  void* get_buffer(size_t mad_size);

  int port_id_;
  int fd_ = -1;
  std::vector<SmpAgent> smp_agents_;
  int rmpp_agent_ = -1;
  int plain_agent_ = -1;
  int listening_agent_ = -1;
  Registration listening_{};
  std::vector<uint64_t> buffer_;
};

}  // namespace madtun
