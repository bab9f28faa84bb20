#include "sqp/steering_module.hpp"

#include <fcntl.h>
#include <sys/inotify.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstddef>
#include <cstring>
#include <optional>
#include <stdexcept>
#include <string_view>
#include <utility>

#include "kernel/madtun_cm.h"
#include "sqp/host_ports.hpp"
#include "sqp/umad_file.hpp"

namespace madtun {
namespace {

constexpr const char* kSteeringDevice = "/dev/madtun_cm";

static_assert(kSteeredCmAgent.class_version == MADTUN_CM_CLASS_VERSION);
static_assert(std::to_underlying(SteeringRule::Type::local_id) == MADTUN_CM_LOCAL_ID &&
              std::to_underlying(SteeringRule::Type::gid) == MADTUN_CM_GID &&
              std::to_underlying(SteeringRule::Type::remote_id) == MADTUN_CM_REMOTE_ID &&
              std::to_underlying(SteeringRule::Type::ip_address) == MADTUN_CM_IP_ADDRESS);

// struct madtun_cm_rule, with the types that convert the byte order.
struct RuleArgument {
  Guid node_guid;
  uint8_t port_number;
  SteeringRule::Type type;
  Partition partition;
  CommId comm_id;
  Gid address;
};
static_assert(sizeof(RuleArgument) == sizeof(madtun_cm_rule) &&
              offsetof(RuleArgument, comm_id) == offsetof(madtun_cm_rule, comm_id));

Fd open_steering_device() { return Fd(open(kSteeringDevice, O_WRONLY | O_CLOEXEC)); }

std::string describe_steering_error(int error) {
  const std::string text = std::string(kSteeringDevice) + ": " + std::strerror(error);
  if (error == ENOTTY) return text + "; load the madtun_cm of this version of madtun-cm-dkms";
  if (error != EACCES && error != EPERM) return text;
  return text +
         "; madtund needs write access, which its udev rule and its unit's DeviceAllow= give";
}

}  // namespace

SteeringModule::SteeringModule(const PortIdentity& port)
    : port_(port), watch_(inotify_init1(IN_NONBLOCK | IN_CLOEXEC)) {
  if (inotify_add_watch(watch_.get(), "/dev", IN_CREATE | IN_DELETE | IN_ATTRIB) < 0) {
    watch_ = {};
    pinned_device_ = open_steering_device();
  }
  check_availability();
}

// No connection has the ID zero, so removing its rule changes nothing.
void SteeringModule::check_availability() {
  ++generation_;
  error_.clear();
  is_available_ = remove_rule(SteeringRule::for_local_id({}));
}

bool SteeringModule::handle_events() {
  bool has_changed = false;
  alignas(inotify_event) std::array<char, 4096> buffer;
  const ssize_t size = read(watch_.get(), buffer.data(), buffer.size());
  for (ssize_t offset = 0; offset < size;) {
    const auto* const event = reinterpret_cast<const inotify_event*>(&buffer[offset]);
    has_changed |= (event->mask & IN_Q_OVERFLOW) != 0 ||
                   (event->len != 0 && std::string_view(event->name) == "madtun_cm");
    offset += static_cast<ssize_t>(sizeof *event + event->len);
  }
  if (has_changed) check_availability();
  return has_changed;
}

void SteeringModule::set_port(const PortIdentity& port) {
  if (port.node_guid != port_.node_guid) ++generation_;
  port_ = port;
}

int SteeringModule::send_command(unsigned long command, const SteeringRule& rule, CommId* comm_id) {
  RuleArgument argument{port_.node_guid, static_cast<uint8_t>(port_.name.number),
                        rule.type,       rule.partition,
                        rule.comm_id,    rule.address};
  const Fd device = open_steering_device();
  const int result = device ? ioctl(device.get(), command, &argument) : -1;
  // These two mean that the module, or the adapter, is absent. Both are reported elsewhere.
  if (result < 0 && errno != ENOENT && errno != ENODEV) error_ = describe_steering_error(errno);
  if (result == 0 && comm_id != nullptr) *comm_id = argument.comm_id;
  return result;
}

bool SteeringModule::add_rule(const SteeringRule& rule) {
  return send_command(MADTUN_CM_ADD_RULE, rule) == 0;
}

bool SteeringModule::remove_rule(const SteeringRule& rule) {
  return send_command(MADTUN_CM_REMOVE_RULE, rule) == 0;
}

CommId SteeringModule::reserve_comm_id() {
  CommId id;
  send_command(MADTUN_CM_RESERVE_ID, SteeringRule::for_local_id({}), &id);
  return id;
}

bool SteeringModule::mark_rules_stale() {
  error_.clear();
  return send_command(MADTUN_CM_MARK_STALE, {}) == 0;
}

bool SteeringModule::prune_stale_rules() { return send_command(MADTUN_CM_PRUNE_STALE, {}) > 0; }

// Only one agent can register for a port's steered MADs, so the registration serves as a lock.
void remove_unused_steering_rules(const PortIdentity& port) {
  SteeringModule module(port);
  if (!module.is_available()) return;
  std::optional<UmadFile> file;
  for (const HostPort& host_port : list_host_ports()) {
    if (host_port.node_guid != port.node_guid || host_port.name.number != port.name.number)
      continue;
    try {
      const Registration registration{kSteeredCmAgent, Methods::from_method(UMAD_METHOD_SEND)};
      if (!file.emplace(host_port.name).listen(registration)) return;
    } catch (const std::runtime_error&) {  // The port cannot be opened, so it may be in use.
      return;
    }
  }
  for (bool has_more = module.mark_rules_stale(); has_more;) has_more = module.prune_stale_rules();
}

}  // namespace madtun
