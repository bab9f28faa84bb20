#include "daemon/port/tunnels.hpp"

#include <sys/stat.h>

#include <algorithm>
#include <expected>

#include "daemon/port/group_quota.hpp"
#include "daemon/port/notices.hpp"
#include "daemon/port/port_recorder.hpp"
#include "daemon/port/sysfs_writer.hpp"
#include "daemon/port/vf_socket.hpp"
#include "daemon/port/vf_tunnel_qp.hpp"
#include "daemon/runtime/log.hpp"
#include "demux/vf/listeners.hpp"
#include "tunnel/service_end.hpp"
#include "tunnel/shm/shared_memory.hpp"

namespace madtun {
namespace {

constexpr const char* kDescriptorLimitMessage =
    "this VF has exhausted its share of madtund's limit on open files (RLIMIT_NOFILE)";
constexpr const char* kMemoryLimitMessage =
    "this VF has exhausted its share of madtund's memory (max_memory_mib)";

// Returns a number that differs between hosts and between boots, but not between runs of the
// service. The unit hides the kernel's boot_id, so it is a hash of the time, in nanoseconds, at
// which the lock file in `runtime_dir` was created.
uint64_t read_boot_id(const std::string& runtime_dir) {
  constexpr uint64_t kMultiplier = 0x9e37'79b9'7f4a'7c15;
  struct stat lock{};
  stat((runtime_dir + "/lock").c_str(), &lock);
  return static_cast<uint64_t>(lock.st_mtim.tv_sec * 1'000'000'000 + lock.st_mtim.tv_nsec) *
         kMultiplier;
}

}  // namespace

// The state that the processes attached to one VF share.
struct Tunnels::VfGuests {
  // The memory of an idle attachment, for the largest transport, which is shared memory.
  static constexpr size_t kAttachmentBytes = sizeof(ServiceEnd) + sizeof(Rings);
  // The buffers of a VF's processes may reach this size even if its memory account is exhausted. It
  // fits the longest message.
  static constexpr size_t kGuaranteedBufferBytes = size_t{256} << 10;

  VfGuests(Tunnels& tunnels, const PortDependencies& dependencies, const Vf& owner_vf,
           std::unique_ptr<UnixListener> listener)
      : vf(owner_vf),
        budget(tunnels.router_.get_memory_budget()),
        socket(dependencies.loop, std::move(listener), dependencies.descriptors,
               [this, &tunnels](Fd fd) { tunnels.attach_guest(*this, std::move(fd)); }),
        qp(dependencies.loop, tunnels.port_number_, tunnels.on_work_),
        memory_lease(vf.memory, 0),
        claim_lease(socket.lease_descriptors(0)),
        attachment_log(dependencies.loop, dependencies.audit, vf.policy.name) {}

  // A VF may always have one process and its tunnel QP. They are charged at most half of its
  // guaranteed memory, because thousands of VFs would otherwise leave none for requests.
  void update_memory_lease() {
    const size_t base_bytes = attachments.empty() ? 0 : kAttachmentBytes;
    const size_t guaranteed_bytes =
        std::min(base_bytes + qp.get_buffer_bytes(), budget.limit / budget.vf_count / 4);
    memory_lease.resize(guaranteed_bytes + attachments.size() * kAttachmentBytes - base_bytes +
                        buffer_size + backlog_size);
  }

  // A listener can make the wire open a descriptor, to register an agent for its class.
  void update_claim_lease() {
    claim_lease.resize(std::ranges::count_if(vf.listeners, [](const Listener& listener) {
      return needs_agent_registration(listener.registration.agent_key);
    }));
  }

  // Checks that one more process fits, leaving an equal amount of memory for the VF's requests.
  std::expected<void, std::string> check_capacity() const {
    if (attachments.size() + socket.count_unread_sockets() >= kMaxAttachments) {
      return std::unexpected("this VF has reached its limit of attached processes, " +
                             std::to_string(kMaxAttachments));
    }
    if (!socket.can_allocate_descriptor()) return std::unexpected(kDescriptorLimitMessage);
    if (attachments.empty() || vf.memory->can_allocate(2 * kAttachmentBytes)) return {};
    return std::unexpected(kMemoryLimitMessage);
  }

  const Vf& vf;  // Valid while the VF has a socket.
  const MemoryBudget& budget;
  VfSocket socket;
  VfTunnelQp qp;
  std::vector<Attachment*> attachments;
  size_t buffer_size = 0;     // For commands and partly received messages.
  size_t backlog_size = 0;    // For MADs that the guests have not read.
  size_t fragment_count = 0;  // Fragments received in the current poll().
  MemoryLease memory_lease;
  MemoryLease claim_lease;
  AttachmentLog attachment_log;
  GroupQuota group_quota{vf};
};

// The tunnel of one process. It passes received MADs directly to the router.
struct Tunnels::Attachment final : ServiceEnd::Owner {
  Attachment(Tunnels& owner, VfGuests& vf_guests, AttachmentId initial_id, Fd fd)
      : tunnels(owner),
        guests(vf_guests),
        id(initial_id),
        process{get_peer_credentials(fd), Clock::now()},
        end(std::move(fd), *this) {}
  ~Attachment() override {
    source = {};
    guests.socket.close_after_read(end.release_socket());
  }

  const Vf& get_vf() const { return guests.vf; }
  const Port& get_port() const override { return get_vf().view; }
  VfInstance get_instance() const override {
    const uint64_t peer_id =
        process.pid == 0 ? 0 : tunnels.boot_id_ + static_cast<uint64_t>(process.pid);
    return {get_vf().policy.instance, get_vf().policy.guid, peer_id};
  }
  void on_batch(std::span<const Fragment> batch) override {
    for (const Fragment& fragment : batch)
      tunnels.router_.prefetch_from_guest(get_vf().id, id, fragment.data);
  }
  void on_mad(GuestPacket& packet) override {
    tunnels.router_.route_from_guest(guests.vf.id, id, packet, tunnels.now_);
  }
  bool on_listen(const Registration& registration) override {
    if (needs_agent_registration(registration.agent_key) &&
        !guests.socket.can_allocate_descriptor()) {
      log_error(std::string("listener registration refused: ") + kDescriptorLimitMessage);
      return false;
    }
    const Reason refusal =
        tunnels.router_.add_listener(guests.vf.id, {id, registration}, tunnels.now_);
    if (refusal != Reason::none)
      log_error("listener registration refused: " + std::string(get_reason_info(refusal).name));
    notices.send_once(end, refusal, Tid());
    guests.update_claim_lease();
    return refusal == Reason::none;
  }
  void on_stop_listening(const Registration& registration) override {
    tunnels.router_.remove_listener(guests.vf.id, {id, registration}, tunnels.now_);
    guests.update_claim_lease();
  }
  void on_command_name(Bytes command) override {
    tunnels.recorder_.add_process(id, get_vf(), process, command);
  }
  void on_cm_process(CmProcessId cm_process) override {
    tunnels.router_.attach_cm(guests.vf.id, id, cm_process);
  }
  ClaimResult on_claim(const ServiceClaim& claim) override {
    return tunnels.router_.claim_service(guests.vf.id, id, claim, tunnels.now_);
  }
  void on_release(const ServiceClaim& claim) override {
    tunnels.router_.release_service(guests.vf.id, id, claim);
  }
  bool on_join_group(const Gid& group) override {
    const Reason refusal = groups.join_group(group);
    if (refusal != Reason::none)
      log_error("may not join a group: " + std::string(get_reason_info(refusal).name));
    notices.send_once(end, refusal, Tid());
    return refusal == Reason::none;
  }
  void on_leave_group(const Gid& group) override { groups.leave_group(group); }
  void on_resolve_address(const Gid& address) override {
    if (const auto result = tunnels.router_.resolve_address(get_vf().id, id, address, tunnels.now_))
      end.send_resolution(*result);
  }
  // A process with no backlog always receives single MADs, even if another process's backlog has
  // exhausted the account. It must also be able to send requests, so backlogs may use at most four
  // fifths of the VF's memory.
  bool has_capacity_for(const Mad& mad) const override {
    if (end.get_backlog_bytes() == 0 && mad.size() <= kMadSize) return true;
    return mad.size() <= kMaxMessageToGuest &&
           get_vf().memory->can_allocate(mad.size() + guests.backlog_size / 4);
  }
  std::shared_ptr<TunnelQp> get_tunnel_qp() override {
    std::shared_ptr<TunnelQp> qp = guests.qp.open(get_vf(), tunnels.router_.get_port());
    guests.update_memory_lease();
    return qp;
  }
  // Another process has opened the same channel, as happens in a VM. It gets a new AttachmentId, so
  // that it receives nothing addressed to the previous process.
  void on_new_session() override {
    tunnels.detach_process(*this);
    notices = {};
    groups.leave_all_groups();
    guests.update_claim_lease();
    auto entry = tunnels.attachments_.extract(id);
    entry.key() = id = AttachmentId{++tunnels.last_id_};
    tunnels.attachments_.insert(std::move(entry));
  }
  void on_datagram() override { tunnels.mark_busy(*this); }

  void log_error(const std::string& description) const {
    log_guest_error("vf " + get_vf().policy.name + ": a guest " + description);
  }

  // Runs `body`. An error closes only this tunnel, at the next flush().
  template <class Body>
  void run_guarded(Body body) {
    if (is_finished) return;
    try {
      body();
    } catch (const TunnelClosed&) {
      end.drain();
      is_finished = true;
    } catch (const std::runtime_error& error) {
      log_error(std::string("was disconnected: ") + error.what());
      is_finished = true;
    }
    if (end.get_backlog_bytes() != backlog_size || end.get_buffer_bytes() != buffer_size)
      update_memory_lease();
  }

  // A partly received message cannot be dropped, so a tunnel that has no memory for it is closed.
  void update_memory_lease() {
    const bool has_grown = end.get_buffer_bytes() > buffer_size;
    guests.backlog_size += end.get_backlog_bytes() - backlog_size;
    guests.buffer_size += end.get_buffer_bytes() - buffer_size;
    backlog_size = end.get_backlog_bytes();
    buffer_size = end.get_buffer_bytes();
    guests.update_memory_lease();
    if (is_finished || !has_grown || guests.buffer_size <= VfGuests::kGuaranteedBufferBytes) return;
    is_finished = !get_vf().memory->can_allocate(0);
    if (is_finished) log_error(std::string("was disconnected: ") + kMemoryLimitMessage);
  }

  Tunnels& tunnels;
  VfGuests& guests;
  AttachmentId id;
  Process process;
  ServiceEnd end;
  Notices notices;
  GroupQuota::Process groups{guests.group_quota};
  EventLoop::Source source;
  MemoryLease descriptor_lease = guests.socket.lease_descriptors(1);
  // Included in the totals of `guests`.
  size_t backlog_size = 0, buffer_size = 0;
  bool is_busy = false;  // It is in busy_list_.
  bool is_watching_writable = false;
  bool was_used = false;  // Since the last flush.
  Time last_use_time;
  bool is_finished = false;
};

Tunnels::Tunnels(const PortDependencies& dependencies, Router& router, PortRecorder& recorder,
                 int port_number, EventLoop::Handler on_work)
    : dependencies_(dependencies),
      router_(router),
      recorder_(recorder),
      port_number_(port_number),
      on_work_(std::move(on_work)),
      boot_id_(read_boot_id(dependencies.runtime_dir)) {}

Tunnels::~Tunnels() = default;

void Tunnels::add_socket(const Vf& vf, std::unique_ptr<UnixListener> listener) {
  auto guests = std::make_unique<VfGuests>(*this, dependencies_, vf, std::move(listener));
  dependencies_.sysfs.refresh_files(vf);
  if (vf.inactive_reason != InactiveReason::registering) guests->socket.start_accepting();
  vfs_[vf.id] = std::move(guests);
}

std::unique_ptr<UnixListener> Tunnels::release_socket(VfId vf) {
  const std::unique_ptr<VfGuests> guests = std::move(vfs_.extract(vf).mapped());
  while (!guests->attachments.empty()) remove_attachment(*guests->attachments.back());
  return guests->socket.release();
}

void Tunnels::recreate_socket(VfId vf) {
  if (has_socket(vf)) vfs_.at(vf)->socket.recreate_socket();
}

void Tunnels::restrict_to_owner(VfId vf, const Owner& owner) {
  if (!has_socket(vf)) return;
  // The kernel checks permissions at connect(), so the backlog may hold the previous owner.
  recreate_socket(vf);
  for (Attachment* attachment : vfs_.at(vf)->attachments) {
    if (is_peer_permitted(attachment->end.get_fd(), attachment->process, owner)) continue;
    attachment->run_guarded([&] {
      attachment->end.refuse("the VF's owner has changed, and uid " +
                             std::to_string(attachment->process.uid) + " may no longer attach");
    });
    mark_busy(*attachment);
  }
  on_work_();  // Removes those attachments, with their listeners.
}

void Tunnels::check_tunnel_qp(VfGuests& guests, const Vf& vf) {
  const auto close_reason = guests.qp.close_if_unusable(vf, router_.get_port());
  if (!close_reason) return;
  for (Attachment* attachment : guests.attachments) {
    if (!attachment->end.uses_verbs()) continue;
    attachment->run_guarded([&] { attachment->end.refuse(*close_reason); });
    mark_busy(*attachment);
  }
}

void Tunnels::on_vf_changed(const Vf& vf) {
  if (!vfs_.contains(vf.id)) return;
  VfGuests& guests = *vfs_.at(vf.id);
  if (vf.inactive_reason != InactiveReason::registering) guests.socket.start_accepting();
  check_tunnel_qp(guests, vf);
  dependencies_.sysfs.refresh_files(vf);
  guests.update_memory_lease();
  guests.update_claim_lease();
  for (Attachment* attachment : guests.attachments) {
    attachment->end.schedule_port_update();
    mark_busy(*attachment);
  }
}

void Tunnels::attach_guest(VfGuests& guests, Fd fd) {
  if (const auto capacity = guests.check_capacity(); !capacity) {
    const std::string& reason = capacity.error();
    log_guest_error("vf " + guests.vf.policy.name + ": a guest was refused: " + reason);
    return guests.socket.close(ServiceEnd::refuse_connection(std::move(fd), reason));
  }
  const AttachmentId id{++last_id_};
  Attachment& attachment =
      *(attachments_[id] = std::make_unique<Attachment>(*this, guests, id, std::move(fd)));
  guests.attachments.push_back(&attachment);
  dependencies_.sysfs.create_files(guests.vf);
  guests.attachment_log.log_attachment(attachment.process);
  guests.update_memory_lease();
  update_guest_presence(guests);
  attachment.source =
      dependencies_.loop.add_io_source(attachment.end.get_fd(), [this, &attachment] {
        now_ = Clock::now();
        attachment.run_guarded([&] { attachment.end.on_readable(); });
        if (attachment.guests.vf.guests != GuestPresence::running)
          update_guest_presence(attachment.guests);
        mark_busy(attachment);
        on_work_();
      });
}

void Tunnels::update_guest_presence(const VfGuests& guests) {
  const auto is_open = [](const Attachment* attachment) { return attachment->end.is_open(); };
  GuestPresence presence =
      guests.attachments.empty() ? GuestPresence::none : GuestPresence::connected;
  if (std::ranges::any_of(guests.attachments, is_open)) presence = GuestPresence::running;
  if (presence != guests.vf.guests) router_.set_guests(guests.vf.id, presence, now_ = Clock::now());
}

void Tunnels::mark_busy(Attachment& attachment) {
  if (!std::exchange(attachment.is_busy, true)) busy_list_.push_back(&attachment);
}

void Tunnels::detach_process(const Attachment& attachment) {
  recorder_.begin_detach(attachment.id);
  router_.detach(attachment.guests.vf.id, attachment.id, now_);
  recorder_.remove_process(attachment.id);
}

void Tunnels::remove_attachment(Attachment& attachment) {
  recorder_.remove_process(attachment.id);
  VfGuests& guests = attachment.guests;
  guests.backlog_size -= attachment.backlog_size;
  guests.buffer_size -= attachment.buffer_size;
  std::erase(guests.attachments, &attachment);
  guests.update_memory_lease();
  guests.update_claim_lease();
  std::erase(busy_list_, &attachment);
  attachments_.erase(AttachmentId{attachment.id});
}

Reason Tunnels::deliver_mad(AttachmentId attachment_id, const GuestAddress& address,
                            const Mad& mad) {
  const auto it = attachments_.find(attachment_id);
  if (it == attachments_.end() || it->second->is_finished) return Reason::guest_gone;
  Attachment& attachment = *it->second;
  if (!attachment.has_capacity_for(mad)) return Reason::guest_not_reading;
  attachment.run_guarded([&] { attachment.end.post(address, mad); });
  attachment.was_used = true;
  mark_busy(attachment);
  return attachment.is_finished ? Reason::guest_gone : Reason::none;
}

void Tunnels::send_resolution(AttachmentId attachment_id, const AddressResolution& resolution) {
  const auto it = attachments_.find(attachment_id);
  if (it == attachments_.end()) return;
  Attachment& attachment = *it->second;
  attachment.run_guarded([&] { attachment.end.send_resolution(resolution); });
  mark_busy(attachment);
}

void Tunnels::notify_requester(const Event& event) {
  const auto it = attachments_.find(event.attachment);
  if (it == attachments_.end()) return;
  Attachment& attachment = *it->second;
  const Tid tid = event.guest ? event.guest->tid : Tid();
  if (attachment.notices.send_once(attachment.end, event.verdict.reason, tid))
    mark_busy(attachment);
}

bool Tunnels::poll(Time now) {
  now_ = now;
  bool has_received = false;
  // A VF's processes share one batch, so their order rotates for fairness.
  if (busy_list_.size() > 1)
    std::rotate(busy_list_.begin(), busy_list_.begin() + 1, busy_list_.end());
  for (Attachment* attachment : busy_list_) attachment->guests.fragment_count = 0;
  // Routing a MAD can make another tunnel busy, so the vector grows during the iteration.
  for (size_t index = 0; index < busy_list_.size(); ++index) {  // NOLINT(*-loop-convert)
    Attachment& attachment = *busy_list_[index];
    if (attachment.guests.fragment_count >= Endpoint::kBatchSize) continue;
    attachment.run_guarded([&] {
      const size_t fragment_count = attachment.end.poll();
      attachment.guests.fragment_count += fragment_count;
      if (fragment_count != 0) attachment.was_used = has_received = true;
    });
  }
  return has_received;
}

bool Tunnels::flush(Time idle_since) {
  std::vector<Attachment*> finished_attachments;
  std::erase_if(busy_list_, [&](Attachment* attachment) {
    attachment->run_guarded([&] {
      attachment->end.flush();
      if (attachment->end.uses_verbs()) attachment->guests.qp.update_timer();
      if (attachment->is_watching_writable != attachment->end.has_unsent_commands()) {
        attachment->is_watching_writable = !attachment->is_watching_writable;
        attachment->source.watch_writable(attachment->is_watching_writable);
      }
      if (std::exchange(attachment->was_used, false)) attachment->last_use_time = now_;
      attachment->is_busy = attachment->last_use_time > idle_since || !attachment->end.arm();
    });
    if (attachment->is_finished) finished_attachments.push_back(attachment);
    return !attachment->is_busy;
  });
  for (Attachment* attachment : finished_attachments) {
    detach_process(*attachment);
    const VfGuests& guests = attachment->guests;
    remove_attachment(*attachment);
    update_guest_presence(guests);
  }
  return !busy_list_.empty();
}

VerbsCounters Tunnels::get_verbs_counters(VfId vf) const {
  const auto it = vfs_.find(vf);
  return it == vfs_.end() ? VerbsCounters() : it->second->qp.get_counters();
}

std::vector<Tunnels::Process> Tunnels::list_processes(VfId vf) const {
  std::vector<Process> processes;
  if (!has_socket(vf)) return processes;
  for (const Attachment* attachment : vfs_.at(vf)->attachments)
    processes.push_back(attachment->process);
  return processes;
}

size_t Tunnels::count_groups(VfId vf) const {
  return has_socket(vf) ? vfs_.at(vf)->group_quota.count_groups() : 0;
}

size_t Tunnels::count_attachments(VfId vf) const {
  const auto it = vfs_.find(vf);
  return it == vfs_.end() ? 0 : it->second->attachments.size();
}

}  // namespace madtun
