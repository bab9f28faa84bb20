// libmadtun-sim.so: emulates an adapter and its driver on top of ibsim.
//
// The library has the guest library's libibumad API and MAD layer, with this Link in place of the
// tunnel. It exists because ibsim carries only bare 256-byte MADs, while madtun is about P_Keys,
// GIDs and long messages. SimRecord carries those through ibsim, and SimSlot is the connection to
// it.
//
// Like an adapter, this link converts table indexes to a P_Key and a source GID when it sends, and
// drops a received MAD that matches neither table. It caches both tables, and rereads them before
// it drops a MAD. ibsim's ports have no alias GUIDs, so the GID table is read from the SA.
//
// $SIM_HOST may list several nodes, separated by commas. They are the adapters ibsim0, ibsim1 and
// so on.
//
// The simulator's exit is reported as an adapter removal. A new simulator with the same name
// restores the adapter.
#include "lab/sim/sim_link.hpp"

#include <poll.h>
#include <sys/inotify.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <system_error>

#include "lab/sim/sim_slot.hpp"
#include "mad/sa_records.hpp"

namespace madtun {
namespace {

constexpr Duration kPkeyCacheLifetime = 20ms;
constexpr Duration kAliasCacheLifetime = 1s;
constexpr Duration kAliasTimeout = 500ms;
constexpr Guid kSaWellKnownGuid{0x0200'0000'0000'0002};

std::string get_environment_variable(const char* name, const char* fallback) {
  const char* const value = std::getenv(name);
  return value != nullptr ? value : fallback;
}

uint16_t get_rate_gbps(const PortInfo& info) {
  const int lanes = info.link_width_active == 2   ? 4
                    : info.link_width_active == 4 ? 8
                    : info.link_width_active == 8 ? 12
                                                  : 1;
  return static_cast<uint16_t>(lanes * info.get_active_speed() * 5 / 2);
}

class SimLink : public SimulatedLink {
 public:
  SimLink(std::string node, std::string device)
      : node_(std::move(node)), device_(std::move(device)) {
    connect();
  }

  Adapter get_adapter() override {
    if (!is_connected()) connect();
    const NodeInfo node = *view_as<NodeInfo>(query(SimSlot::Query::node_info));
    const auto info = std::bit_cast<PortInfo>(query(SimSlot::Query::port_info));
    const PkeyBlock& table = get_pkeys(true);
    const int number = node.node_type == NodeInfo::kSwitch ? 0 : 1;
    return {.name = device_,
            .type = "simulator",
            .node_type = node.node_type,
            .port_number = number,
            .port = {{.state = LinkState(info.get_state()),
                      .physical_state = info.get_physical_state(),
                      .lmc = info.get_lmc(),
                      .sm_sl = info.get_sm_sl(),
                      .lid = info.lid,
                      .sm_lid = info.sm_lid,
                      .gigabits = get_rate_gbps(info),
                      .capabilities = info.capabilities,
                      .subnet_prefix = info.subnet_prefix,
                      .guid = Guid(node.node_guid.value() + number),
                      .node_guid = node.node_guid,
                      .system_guid = node.system_guid},
                     {table.begin(), table.end()}}};
  }

  // A subnet manager sets IsSM by holding this file open. Other programs also query the path, so
  // inotify detects the open() itself.
  std::string get_issm_path() override {
    const auto path = [this] { return "/proc/self/fd/" + std::to_string(issm_file_.get()); };
    if (issm_file_) return path();
    issm_file_ = Fd(memfd_create("issm", MFD_CLOEXEC), "memfd_create");
    issm_watch_ = Fd(inotify_init1(IN_NONBLOCK | IN_CLOEXEC), "inotify_init1");
    if (inotify_add_watch(issm_watch_.get(), path().c_str(), IN_OPEN | IN_CLOSE) < 0) {
      throw_errno("inotify_add_watch");
    }
    fds_.add(issm_watch_.get());
    return path();
  }

  bool listen(const Registration& /*registration*/) override {
    if (!open_listener()) return false;
    ++registration_count_;
    return true;
  }

  void stop_listening(const Registration& /*registration*/) override {
    if (--registration_count_ == 0 && client_slot_ && !issm_file_) close(listener_);
  }

  int send(const GuestPacket& packet) override {
    const MadHeader& header = packet.mad.header();
    SimMessage message{.peer = packet.address.peer, .mad = packet.mad};
    if (is_smp_class(header.mgmt_class)) {
      message.peer.has_grh = 0;
    } else {
      const size_t index = packet.address.pkey_index.value();
      if (index >= kPkeysPerBlock) return EINVAL;
      message.pkey = get_pkeys(false)[index] ? pkeys_[index] : get_pkeys(true)[index];
      if (!message.pkey) return 0;  // An adapter would send it with an invalid key.
    }
    if (message.peer.has_grh != 0) {
      const size_t index = packet.address.gid_index.value();
      for (const bool force_refresh : {false, true}) {
        if (!message.local_gid && index < get_gids(force_refresh).size())
          message.local_gid = gids_[index];
      }
      if (!message.local_gid) return EINVAL;
    }
    if (is_sa(header) && header.attr_id == GuidInfoRecord::kAttribute) gids_expiry_ = {};
    post(message);
    return 0;
  }

  bool has_unsent() override { return is_connected() && get_sending_slot().has_unsent(); }
  bool imitates_kernel_rmpp() const override { return true; }
  // As in kernels since mid-2025, with the default recv_queue_size. Class zero only sends.
  size_t get_max_outstanding(uint8_t agent_class) const override {
    if (agent_class == UMAD_CLASS_SUBN_ADM) return 16;
    return agent_class == 0 || agent_class == UMAD_CLASS_CM || is_smp_class(agent_class) ? 128 : 0;
  }
  bool pop_removal_event() override { return std::exchange(was_removed_, false); }
  int get_fd() const override { return fds_.get_fd(); }

  void poll(Receiver& receiver, bool woken) override {
    if (woken) {
      update_is_sm();
      if (is_connected()) get_sending_slot().write_some();
      if (client_slot_) client_slot_->read_some();
      if (listener_) listener_->read_some();
    }
    for (reassemble_received(); !arrivals_.empty();) {
      SimMessage message = std::move(arrivals_.front());
      arrivals_.pop_front();
      const bool is_smp = is_smp_class(message.mad.header().mgmt_class);
      const auto pkey_index = is_smp ? VirtualPkeyIndex(0) : accept_pkey(message.pkey);
      const auto gid_index =
          message.peer.has_grh != 0 ? accept_gid(message.local_gid) : VirtualGidIndex(0);
      if (!pkey_index || !gid_index) continue;
      GuestPacket packet{{message.peer, *pkey_index, *gid_index}, 0ms, std::move(message.mad)};
      receiver.on_receive(packet);
    }
  }

  bool arm() override {
    if (is_waiting_for_writable_ != has_unsent()) {
      is_waiting_for_writable_ = has_unsent();
      fds_.watch_writable(get_sending_slot().get_fd(), is_waiting_for_writable_);
    }
    reassemble_received();
    return arrivals_.empty();
  }

 private:
  bool is_connected() const { return client_slot_ || listener_; }

  void connect() {
    client_slot_ = SimSlot::open(simulator_, node_, false);
    fds_.add(client_slot_->get_fd());
    if (std::atoi(get_environment_variable("SIM_SET_ISSM", "0").c_str()) == 0) return;
    if (!open_listener()) throw std::runtime_error("another process listens on this node");
    listener_->set_is_sm(true);
  }

  SimSlot& get_sending_slot() {
    if (!is_connected()) throw std::system_error(ENODEV, std::generic_category(), "no simulator");
    return client_slot_ ? *client_slot_ : *listener_;
  }

  SimSlot::Data query(SimSlot::Query query_type) {
    SimSlot& slot = get_sending_slot();
    try {
      return slot.query(query_type);
    } catch (const std::system_error&) {
      close(client_slot_);
      close(listener_);
      arrivals_.clear();
      has_sent_ = is_waiting_for_writable_ = false;
      gids_expiry_ = {};
      was_removed_ = true;
      throw;
    }
  }

  bool open_listener() {
    if (listener_ || !client_slot_) return listener_ != nullptr;
    listener_ = SimSlot::open(simulator_, node_, true);
    if (!listener_) return false;
    fds_.add(listener_->get_fd());
    if (!has_sent_) close(client_slot_);
    return true;
  }

  void close(std::unique_ptr<SimSlot>& slot) {
    if (slot) fds_.remove(slot->get_fd());
    slot.reset();
  }

  void update_is_sm() {
    for (inotify_event event{}; issm_watch_ && read(issm_watch_.get(), &event, sizeof event) > 0;) {
      if (open_listener()) listener_->set_is_sm((event.mask & IN_OPEN) != 0);
    }
  }

  void post(const SimMessage& message) {
    has_sent_ = true;
    for (const SimRecord& record : encode_records(message)) get_sending_slot().send(record);
    get_sending_slot().write_some();
  }

  void reassemble_received() {
    for (SimSlot* slot : {client_slot_.get(), listener_.get()}) {
      for (; slot != nullptr && !slot->get_received().empty(); slot->get_received().pop_front()) {
        if (auto message = reassembler_.add(slot->get_received().front())) {
          arrivals_.push_back(std::move(*message));
        }
      }
    }
  }

  const PkeyBlock& get_pkeys(bool force_refresh) {
    if (force_refresh || Clock::now() >= pkeys_expiry_) {
      pkeys_ = std::bit_cast<PkeyBlock>(query(SimSlot::Query::pkeys));
      pkeys_expiry_ = Clock::now() + kPkeyCacheLifetime;
    }
    return pkeys_;
  }

  // If the SA does not answer, the table stays as it was, as an adapter's would.
  const std::vector<Gid>& get_gids(bool force_refresh) override {
    if (!force_refresh && Clock::now() < gids_expiry_) return gids_;
    const Port port = get_adapter().port;
    gids_.resize(std::max<size_t>(gids_.size(), 1));
    gids_[0] = port.make_gid(port.guid);
    gids_expiry_ = Clock::now() + kAliasCacheLifetime;
    if ((port.capabilities & PortInfo::kIsSm) != 0 && listener_) return gids_;  // This is the SA.

    SimMessage request{.peer = {.lid = port.sm_lid, .qp = kGsiQp},
                       .mad = make_sa_request(UMAD_SA_METHOD_GET_TABLE, GuidInfoRecord::kLid,
                                              GuidInfoRecord{.lid = port.lid})};
    const Tid tid(++alias_query_count_);  // No agent has the hi_tid zero.
    request.mad.header().tid = tid;
    post(request);
    const auto is_response = [tid](const SimMessage& message) {
      return message.mad.header().is_response() &&
             message.mad.header().tid.value() << 16 == tid.value() << 16;
    };
    for (const Time deadline = Clock::now() + kAliasTimeout;
         wait_for_events(get_sending_slot().get_fd(), POLLIN, deadline);) {
      get_sending_slot().write_some();
      get_sending_slot().read_some();
      reassemble_received();
      const auto response = std::ranges::find_if(arrivals_, is_response);
      if (response == arrivals_.end()) continue;
      gids_.resize(1);
      SaRecords(response->mad).for_each<GuidInfoRecord>([&](const GuidInfoRecord& record) {
        gids_.resize(std::max(gids_.size(), (record.block + 1) * kGuidsPerBlock));
        for (size_t entry = 0; entry < kGuidsPerBlock; ++entry) {
          const Guid guid = record.guids[entry];
          if (guid) gids_[record.block * kGuidsPerBlock + entry] = port.make_gid(guid);
        }
      });
      arrivals_.erase(response);
      break;
    }
    return gids_;
  }

  std::optional<VirtualPkeyIndex> accept_pkey(Pkey pkey) {
    if (!pkey) pkey = Pkey::full(kDefaultPartition);
    for (const bool force_refresh : {false, true}) {
      const PkeyBlock& table = get_pkeys(force_refresh);
      for (const Pkey local_pkey :
           {Pkey::full(pkey.partition()), Pkey::limited(pkey.partition())}) {
        const auto it = std::ranges::find(table, local_pkey);
        if (it != table.end() && pkey.can_communicate_with(local_pkey)) {
          return VirtualPkeyIndex(static_cast<uint16_t>(it - table.begin()));
        }
      }
    }
    return std::nullopt;
  }

  std::optional<VirtualGidIndex> accept_gid(const Gid& gid) {
    if (gid.guid == kSaWellKnownGuid) return VirtualGidIndex(0);
    for (const bool force_refresh : {false, true}) {
      const std::vector<Gid>& table = get_gids(force_refresh);
      const auto it = std::ranges::find(table, gid);
      if (gid && it != table.end()) {
        return VirtualGidIndex(static_cast<uint8_t>(it - table.begin()));
      }
    }
    return std::nullopt;
  }

  std::string simulator_ = get_environment_variable("IBSIM_SOCKNAME", "sim");
  std::string node_;
  std::string device_;
  EpollSet fds_;
  // Whether a slot listens is fixed when it is opened, and a response goes to the slot that sent
  // the request. So a process that listens after it has sent keeps its non-listening slot, and
  // opens a second.
  std::unique_ptr<SimSlot> client_slot_;
  std::unique_ptr<SimSlot> listener_;
  bool was_removed_ = false;
  bool has_sent_ = false;
  bool is_waiting_for_writable_ = false;
  size_t registration_count_ = 0;
  Fd issm_file_;
  Fd issm_watch_;
  SimReassembler reassembler_;
  std::deque<SimMessage> arrivals_;
  PkeyBlock pkeys_{};
  Time pkeys_expiry_;
  std::vector<Gid> gids_;
  Time gids_expiry_;
  uint32_t alias_query_count_ = 0;
};

}  // namespace

std::unique_ptr<SimulatedLink> open_simulated_link() {
  return std::make_unique<SimLink>(get_environment_variable("SIM_HOST", ""), "ibsim0");
}

// An address is "DEVICE=NODE".
std::vector<std::string> list_link_addresses() {
  const std::string nodes = get_environment_variable("SIM_HOST", "");
  std::vector<std::string> addresses;
  for (size_t start = 0, end = 0; start <= nodes.size(); start = end + 1) {
    end = std::min(nodes.find(',', start), nodes.size());
    addresses.push_back("ibsim" + std::to_string(addresses.size()) + "=" +
                        nodes.substr(start, end - start));
  }
  return addresses;
}

std::unique_ptr<Link> open_link(const std::string& address) {
  const size_t separator = address.find('=');
  return std::make_unique<SimLink>(address.substr(separator + 1), address.substr(0, separator));
}

}  // namespace madtun
