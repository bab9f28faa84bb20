#include "sqp/port_reader.hpp"

#include <fcntl.h>
#include <infiniband/verbs.h>

#include <algorithm>
#include <utility>

#include "mad/smp.hpp"
#include "sqp/host_groups.hpp"
#include "sqp/ipoib_addresses.hpp"
#include "sqp/umad_ca.hpp"

namespace madtun {
namespace {

constexpr const char* kVerbsClassPath = "/sys/class/infiniband_verbs";

// libibverbs caches the name that a device had when this process first listed it.
std::string get_current_name(const ibv_device& device) {
  return read_first_line(std::filesystem::path(kVerbsClassPath) / device.dev_name / "ibdev");
}

NodeInfo& get_node_info(Port& port) { return reinterpret_cast<NodeInfo&>(port.sma.node_info); }
PortInfo& get_port_info(Port& port) { return reinterpret_cast<PortInfo&>(port.sma.port_info); }

// Verbs has one bit for each speed. PortInfo has SDR to QDR in one field, and FDR and faster in
// another.
void set_speed(PortInfo& info, uint8_t verbs_speed) {
  constexpr uint8_t kQdr = 4;
  info.link_speed = static_cast<uint8_t>(std::min(verbs_speed, kQdr) << 4);
  info.link_speed_ext = verbs_speed & 0xf0;
}

}  // namespace

PortReader::PortReader(const HostPort& port)
    : identity_(port), was_mlx4_master_(port.is_mlx4_master), verbs_(nullptr, ibv_close_device) {}

void PortReader::open_verbs() {
  int count = 0;
  ibv_device** const devices = ibv_get_device_list(&count);
  if (devices == nullptr) return;
  for (ibv_device* device : std::span(devices, count)) {
    if (get_current_name(*device) != identity_.name.device) continue;
    is_unregistering_ = false;
    verbs_.reset(ibv_open_device(device));
  }
  ibv_free_device_list(devices);
  if (!verbs_) return;
  fcntl(verbs_->async_fd, F_SETFL, O_NONBLOCK);
  needs_reopening_ = false;
  gid_reader_.clear_cache();
  if (!monitor_) monitor_.emplace();
}

// A driver that cannot disassociate its contexts, such as rxe, reports no event. Its removal
// deletes the uverbs device, and then blocks until every context is closed.
void PortReader::close_verbs_if_unregistered() {
  if (!verbs_) return;
  std::error_code error_code;
  const auto path = std::filesystem::path(kVerbsClassPath) / verbs_->device->dev_name;
  const bool is_deleted = !std::filesystem::exists(path, error_code) && !error_code;
  // After a deletion, another adapter may have the same uverbs number.
  const std::string name = get_current_name(*verbs_->device);
  if (!is_deleted && (name.empty() || name == identity_.name.device)) return;
  verbs_.reset();
  needs_reopening_ = true;
  is_unregistering_ = is_deleted;
}

int PortReader::get_event_fd() const { return verbs_ ? verbs_->async_fd : -1; }
int PortReader::get_change_fd() const { return monitor_ ? monitor_->get_fd() : -1; }

bool PortReader::read_events(bool has_fd_failed) {
  needs_reopening_ |= has_fd_failed;
  bool sm_changed = false;
  for (ibv_async_event event{}; verbs_ && ibv_get_async_event(verbs_.get(), &event) == 0;) {
    const ibv_event_type type = event.event_type;
    sm_changed |= (type == IBV_EVENT_SM_CHANGE || type == IBV_EVENT_CLIENT_REREGISTER ||
                   type == IBV_EVENT_PORT_ACTIVE) &&
                  event.element.port_num == identity_.name.number;
    // This is the only event for a reset or a removal: the descriptor shows no error.
    needs_reopening_ |= type == IBV_EVENT_DEVICE_FATAL;
    ibv_ack_async_event(&event);
  }
  if (needs_reopening_) verbs_.reset();
  return sm_changed;
}

void PortReader::read_verbs(Port& port) {
  ibv_device_attr device{};
  ibv_port_attr link{};
  if (ibv_query_device(verbs_.get(), &device) != 0 ||
      ibv_query_port(verbs_.get(), static_cast<uint8_t>(identity_.name.number), &link) != 0) {
    return;
  }
  grh_required_ = (link.flags & IBV_QPF_GRH_REQUIRED) != 0;
  NodeInfo& node = get_node_info(port);
  node.device_id = static_cast<uint16_t>(device.vendor_part_id);
  node.revision = device.hw_ver;
  std::ranges::copy(to_bytes(Be32(device.vendor_id)).last(3), node.vendor_id.begin());
  PortInfo& info = get_port_info(port);
  info.link_width_active = link.active_width;
  info.mtu_smsl = static_cast<uint8_t>(link.active_mtu << 4);
  set_speed(info, link.active_speed);
}

Port PortReader::read_port(const UmadCa& ca) {
  const umad_port_t* const physical_port = ca.find_port(identity_.name.number);
  Port port{{.link_layer = *link_layer_,
             .state = LinkState(physical_port->state),
             .physical_state = static_cast<uint8_t>(physical_port->phys_state),
             .lmc = static_cast<uint8_t>(physical_port->lmc),
             .sm_sl = static_cast<uint8_t>(physical_port->sm_sl),
             .lid = Lid(static_cast<uint16_t>(physical_port->base_lid)),
             .sm_lid = Lid(static_cast<uint16_t>(physical_port->sm_lid)),
             .gigabits = static_cast<uint16_t>(physical_port->rate),
             .capabilities = be32toh(physical_port->capmask),
             .subnet_prefix = be64toh(physical_port->gid_prefix),
             .guid = Guid(be64toh(physical_port->port_guid)),
             .node_guid = ca.get_node_guid(),
             .system_guid = Guid(be64toh(ca->system_guid))}};
  for (const uint16_t pkey : std::span(physical_port->pkeys, physical_port->pkeys_size))
    port.pkeys.emplace_back(pkey);

  const auto number = static_cast<uint8_t>(identity_.name.number);
  read_first_line(get_sysfs_path(identity_.name.device) / "node_desc")
      .copy(reinterpret_cast<char*>(port.sma.node_description.data()), sizeof(SmpData));
  port.rate_text = read_first_line(get_sysfs_path(identity_.name.device) / "ports" /
                                   std::to_string(number) / "rate");
  get_node_info(port) = {.base_version = UMAD_BASE_VERSION,
                         .class_version = 1,
                         .node_type = static_cast<uint8_t>(ca->node_type),
                         .num_ports = static_cast<uint8_t>(ca->numports),
                         .local_port_num = number};
  get_port_info(port).local_port_num = number;

  if (verbs_) {
    read_verbs(port);
    port.adapter_name = identity_.name.device;
    port.device_index = ibv_get_device_index(verbs_->device);
    if (port.is_roce()) {
      gid_reader_.read(*verbs_, identity_.name.number, port);
    } else {
      port.gids = read_infiniband_gids(*verbs_, identity_.name.number);
      port.host_groups = read_host_groups();
      port.ipoib_addresses = read_ipoib_addresses(port.guid);
    }
  }
  if (port.is_roce()) port.host_addresses = address_reader_.find_primary_addresses(port.gids);
  port.grh_required = grh_required_ && !port.is_roce();
  return port;
}

PortSnapshot PortReader::make_error_snapshot(std::string error_message) const {
  return {.port = {{.link_layer = link_layer_.value_or(LinkLayer::infiniband)}},
          .error_message = std::move(error_message)};
}

// An open verbs context proves that the adapter is present, although it cannot be read.
PortSnapshot PortReader::make_absent_snapshot() const {
  PortSnapshot snapshot = make_error_snapshot("");
  snapshot.port.is_removed = !verbs_;
  return snapshot;
}

PortSnapshot PortReader::read() {
  const PortName& name = identity_.name;
  if (monitor_ && monitor_->pop_changes(name)) gid_reader_.clear_cache();
  close_verbs_if_unregistered();
  std::optional<UmadCa> ca(name.device);
  if (!*ca || ca->get_node_guid() != identity_.node_guid ||
      get_pci_address(name.device) != identity_.pci_address) {
    const std::vector<HostPort> ports = list_host_ports();
    const HostPort* const physical_port = find_open_port(identity_, ports);
    if (physical_port == nullptr) {
      is_unregistering_ = false;
      return make_absent_snapshot();
    }
    identity_ = *physical_port;
    if (!physical_port->error_message.empty())
      return make_error_snapshot(physical_port->error_message);
    ca.emplace(name.device);
  }
  const umad_port_t* const port = ca->find_port(name.number);
  if (port == nullptr) return make_error_snapshot("");
  if (!link_layer_) link_layer_ = get_link_layer(*port);
  // The VFs were checked against the adapter as it was when the port was opened.
  if (link_layer_ == LinkLayer::infiniband && !was_mlx4_master_ && is_mlx4_master(name.device)) {
    return make_error_snapshot("SR-IOV has been turned on for " + name.device +
                               ", where a VF must have guid = \"shared\"; restart madtund");
  }
  if (!std::exchange(has_tried_verbs_, true) || needs_reopening_) open_verbs();
  if (is_unregistering_) return make_absent_snapshot();
  return {read_port(*ca), identity_};
}

}  // namespace madtun
