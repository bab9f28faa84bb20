// The transport below the libibumad API: a tunnel to madtund, or the simulator in the lab. It is
// not thread-safe, and starts no thread.
#pragma once

#include <memory>
#include <string>

#include "mad/device_name.hpp"
#include "mad/packet.hpp"
#include "mad/port.hpp"

namespace madtun {

struct Adapter {
  std::string name;
  std::string type;
  unsigned node_type = 1;  // A channel adapter.
  int port_number = 1;
  Port port;
  std::string firmware;
  // The VF has the name and the port number of its physical port, which libibverbs accepts.
  bool has_physical_name = false;
};

// A VF has no firmware, but programs expect a version that they can parse.
inline Adapter make_vf_adapter(const Port& port) {
  return {.name = port.device_name.empty() ? kDefaultDeviceName : port.device_name,
          .type = "madtun VF",
          .port = port,
          .firmware = "0.0.0"};
}

class Link {
 public:
  class Receiver {
   public:
    virtual ~Receiver() = default;
    virtual void on_receive(GuestPacket& packet) = 0;
  };

  virtual ~Link() = default;

  virtual Adapter get_adapter() = 0;
  // The file that a subnet manager opens to set the port's IsSM bit. OpenSM's clients also require
  // a path, so a port that cannot run an SM returns one that cannot be opened.
  virtual std::string get_issm_path() { return "/dev/null/a-vf-cannot-be-an-sm"; }
  // Returns false if another program has registered one of the methods, or if policy forbids it.
  virtual bool listen(const Registration& registration) = 0;
  virtual void stop_listening(const Registration& registration) = 0;

  // Never blocks. Returns zero or an errno.
  virtual int send(const GuestPacket& packet) = 0;
  virtual bool has_unsent() = 0;

  // True if the link imitates a port on which the kernel performs RMPP, and false if the other end
  // of the link does.
  virtual bool imitates_kernel_rmpp() const { return false; }

  // The umad status with which a response is delivered: zero, as from the kernel, or an errno.
  virtual int get_umad_status(const MadHeader& /*response*/) const { return 0; }

  // The maximum number of outstanding SA, CM and SMP requests of an agent of this class. Further
  // requests are queued. Zero means unlimited.
  virtual size_t get_max_outstanding(uint8_t /*agent_class*/) const { return 0; }

  // Returns true once after the adapter is removed. Ports that were open then remain unusable, even
  // if the adapter is added again.
  virtual bool pop_removal_event() { return false; }

  // The descriptor is constant for the link's lifetime.
  virtual int get_fd() const = 0;
  // Passes a batch of received MADs to `receiver`. `was_woken` means that get_fd() was readable or
  // get_next_deadline() has passed. If it is false, an empty poll makes no system call.
  virtual void poll(Receiver& receiver, bool was_woken) = 0;
  // How long a caller should busy-poll before it sleeps.
  virtual Duration get_polling_time() const { return {}; }
  // Requests a wake-up on get_fd(). Returns false if work is pending, so the caller must not sleep.
  virtual bool arm() = 0;
  virtual Time get_next_deadline() const { return kNever; }
};

// Each program that has the libibumad API defines these two. An address identifies the link of one
// device. The first function throws if there is no device, and the second if it cannot connect.
std::vector<std::string> list_link_addresses();
std::unique_ptr<Link> open_link(const std::string& address);

}  // namespace madtun
