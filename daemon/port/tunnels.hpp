// The guest side of one port: the processes attached to each VF, and their tunnels.
//
// A process belongs to the VF whose socket it connected to, regardless of what it sends. Each
// tunnel is either armed or busy. An armed tunnel's guest wakes the service with its next MAD, so
// an idle tunnel uses no CPU time. A wake-up or a delivery makes the tunnel busy. poll() reads only
// busy tunnels, and about one batch per VF, regardless of its number of processes. flush() sends
// the queued output, and arms the idle tunnels.
//
// A guest is untrusted, so any call on its tunnel can throw. An exception only marks the tunnel as
// finished. flush() removes it, because no call to the router is in progress then.
//
// Bounds per VF: kMaxAttachments processes, its share of the descriptors, and its memory account,
// which is charged for each process's rings, buffers and undelivered MADs.
#pragma once

#include <unordered_map>

#include "config/owner.hpp"
#include "daemon/port/dependencies.hpp"
#include "daemon/port/descriptor_budget.hpp"
#include "daemon/runtime/audit.hpp"
#include "daemon/runtime/event_loop.hpp"
#include "demux/router.hpp"
#include "os/unix_socket.hpp"

namespace madtun {

class PortRecorder;
struct VerbsCounters;

class Tunnels {
 public:
  static constexpr size_t kMaxAttachments = 256;

  struct Process : Credentials {
    Time attached_at;
  };

  // `on_work` is called when a tunnel needs poll() and flush().
  Tunnels(const PortDependencies& dependencies, Router& router, PortRecorder& recorder,
          int port_number, EventLoop::Handler on_work);
  ~Tunnels();

  void add_socket(const Vf& vf, std::unique_ptr<UnixListener> listener);
  // Disconnects the VF's guests. Remove the VF from the router next.
  std::unique_ptr<UnixListener> release_socket(VfId vf);
  bool has_socket(VfId vf) const { return vfs_.contains(vf); }
  // Call when the VF's state or its policy has changed.
  void on_vf_changed(const Vf& vf);
  // Recreates the VF's socket file. Attached processes stay attached.
  void recreate_socket(VfId vf);
  // Detaches the processes that could not connect to a socket of `owner`, and discards the pending
  // connections. Only the service's user can connect until the socket's owner is set again.
  void restrict_to_owner(VfId vf, const Owner& owner);

  Reason deliver_mad(AttachmentId attachment_id, const GuestAddress& address, const Mad& mad);
  void send_resolution(AttachmentId attachment_id, const AddressResolution& resolution);
  // Sends the event's reason to the process that caused the event; see Notices::send_once().
  void notify_requester(const Event& event);
  // Returns false if nothing was received.
  bool poll(Time now);
  // Arms the tunnels that were last used before `idle_since`. Returns whether any is still busy.
  bool flush(Time idle_since);

  size_t count_attachments(VfId vf) const;
  // The multicast groups that the VF has joined through RDMA-CM.
  size_t count_groups(VfId vf) const;
  std::vector<Process> list_processes(VfId vf) const;
  VerbsCounters get_verbs_counters(VfId vf) const;

 private:
  struct VfGuests;
  struct Attachment;

  void attach_guest(VfGuests& guests, Fd fd);
  void check_tunnel_qp(VfGuests& guests, const Vf& vf);
  void update_guest_presence(const VfGuests& guests);
  void mark_busy(Attachment& attachment);
  void detach_process(const Attachment& attachment);
  void remove_attachment(Attachment& attachment);

  const PortDependencies& dependencies_;
  Router& router_;
  PortRecorder& recorder_;
  int port_number_;
  EventLoop::Handler on_work_;
  uint64_t boot_id_;
  Time now_;
  uint64_t last_id_ = 0;
  std::unordered_map<VfId, std::unique_ptr<VfGuests>> vfs_;
  std::unordered_map<AttachmentId, std::unique_ptr<Attachment>> attachments_;
  std::vector<Attachment*> busy_list_;
};

}  // namespace madtun
