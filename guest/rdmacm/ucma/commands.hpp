// The commands that librdmacm writes to /dev/infiniband/rdma_cm, defined in <rdma/rdma_user_cm.h>.
//
// A command is a header and one structure, which may contain the address of a response buffer. The
// bytes are untrusted: each structure is copied before it is read, and addresses are dereferenced
// only through Caller::get_memory(). Structures differ in size between librdmacm versions, so each
// has a minimum size.
//
// librdmacm has two sets of address commands. It uses the newer set, for every family, if it can
// bind an AF_IB address at start-up.
#pragma once

#include "guest/rdmacm/ucma/ucma.hpp"

namespace madtun::rdmacm {

// The program that wrote a command.
class Caller {
 public:
  virtual ~Caller() = default;
  // Returns a pointer to `size` bytes at `address` in the program, or null if that is invalid.
  virtual void* get_memory(uint64_t address, size_t size) = 0;
  // Returns `none` if `fd` is not a channel's descriptor.
  virtual ChannelId find_channel(int fd) = 0;
};

// Returns zero or an errno, and never waits for an event. Only GET_EVENT on an empty channel
// returns EAGAIN.
int execute_command(Ucma& ucma, ChannelId channel, Bytes command, Caller& caller);

}  // namespace madtun::rdmacm
