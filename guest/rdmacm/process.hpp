// A thread-safe interface to the process's single Session, for callers that are written in C.
//
// The session is created when the device is first opened, and one lock guards it. A command runs in
// the thread that wrote it, with no system call unless it sends a MAD or changes a channel's
// readiness. A background thread does the kernel's asynchronous work: it receives, responds and
// retransmits, independently of the program's calls.
//
// These functions do not throw, and change errno only on failure.
#pragma once

#include <ifaddrs.h>

#include "guest/rdmacm/descriptor_table.hpp"

namespace madtun::rdmacm {

extern constinit DescriptorTable channel_descriptors;

// The result of write_command() if another thread has closed the descriptor.
inline constexpr int kChannelClosed = -1;

// Returns a descriptor, or -1 with errno set, like open(2).
int open_device(int flags) noexcept;
// Returns zero, an errno or kChannelClosed. It never waits for an event.
int write_command(int fd, ChannelId channel, Bytes command) noexcept;
// Appends the VFs' addresses to the result of getifaddrs(), if the process uses librdmacm.
void add_vf_addresses(ifaddrs*& list) noexcept;
// Call after `fd` has become a duplicate of a descriptor of `channel`. Pass `none` if it duplicates
// another file, or is about to be closed.
void set_descriptor_channel(int fd, ChannelId channel) noexcept;

}  // namespace madtun::rdmacm
