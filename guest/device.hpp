// A thread-safe umad device in user space: open ports over one Link.
//
// The kernel receives and retries independently of the program, so a background thread does that
// here. Passing every MAD through that thread would cost a second wake-up, so a thread that waits
// in umad_recv acquires a lease on the link: for kLeaseDuration it reads the link itself, and the
// background thread does not poll it. A lease expires and is never released, so a cancelled thread
// needs no cleanup.
//
// During a lease, a port's descriptor may become readable up to kLeaseDuration late. So leases are
// disabled once the program has called umad_get_fd.
#pragma once

#include <poll.h>

#include <map>
#include <mutex>

#include "guest/mad_layer.hpp"
#include "os/fd.hpp"
#include "os/spinner.hpp"

namespace madtun {

class Device {
 public:
  static constexpr Duration kLeaseDuration = 2ms;

  // The poll(2) arguments and deadlines that a caller of try_receive() passes between calls.
  struct WaitState {
    Time deadline = kNever;  // Set from timeout_ms by the first call.
    Time lease_expiry{};
    std::array<pollfd, 2> fds{};
    int timeout_ms = 0;
    bool is_started = false;
  };
  static constexpr int kWouldBlock = INT32_MIN;
  // Copies the first queued message. The message is dequeued unless the result is negative.
  using CopyCallback = int (*)(const Delivery& delivery, void* context);

  explicit Device(std::string link_address) : link_address_(std::move(link_address)) {}

  // Every method may throw. An int result is a negative errno on failure.
  Adapter get_adapter();
  std::string get_issm_path();
  int open();
  int close(int fd);
  // Records that the program may poll `fd` itself, and returns `fd`.
  int expose_fd(int fd);
  int add_agent(int fd, const Registration& registration, bool uses_rmpp);
  int remove_agent(int fd, uint32_t agent);
  int send(int fd, uint32_t agent, GuestPacket& packet, uint32_t retries);
  // Returns kWouldBlock instead of blocking. If `copy_out` is null, the message stays queued.
  int try_receive(int fd, int timeout_ms, WaitState& wait, CopyCallback copy_out, void* context);

  void before_fork();
  void after_fork_in_parent() { mutex_.unlock(); }
  void after_fork_in_child();
  // Flushes the queued sends, and closes the link.
  void shut_down();

 private:
  struct OpenPort {
    MadLayer::File file;
    EventFd event;  // The program has a duplicate, which it may safely close.
    bool is_signaled = false;
    bool is_removed = false;        // Its adapter was removed.
    bool was_open_at_fork = false;  // The program had not closed its duplicate with close(2).
  };

  Link& get_link();
  OpenPort* find_port(int fd);
  int with_port(int fd, auto body);
  void handle_removal();
  Time get_next_wakeup(Time now) const;
  void process_io(bool was_woken, Time now);
  void update_readiness(Time now, const OpenPort* reader = nullptr);
  void busy_poll(const OpenPort& port, Time now);
  void run_background();

  std::string link_address_;
  std::mutex mutex_;
  std::unique_ptr<Link> link_;
  MadLayer layer_;
  std::map<int, OpenPort> ports_;
  std::optional<EventFd> wakeup_event_;  // Wakes the background thread.
  Time wakeup_time_ = kNever;
  Time lease_expiry_;
  Spinner spinner_;
  bool is_fd_exposed_ = false;
  bool is_shut_down_ = false;
};

}  // namespace madtun
