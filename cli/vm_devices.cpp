#include "cli/vm_devices.hpp"

#include <boost/algorithm/string.hpp>

#include <cstdio>
#include <memory>
#include <ranges>

#include "guest/device_names.hpp"
#include "mad/pci_function.hpp"
#include "tunnel/protocol.hpp"

namespace madtun {
namespace {

std::string escape_characters(const std::string& text, const std::map<char, std::string>& escapes) {
  std::string result;
  for (const char c : text) result += escapes.contains(c) ? escapes.at(c) : std::string(1, c);
  return result;
}

// Returns a string that starts with a version such as "7.2.0", or an empty one if QEMU is missing.
std::string detect_qemu_version() {
  const std::unique_ptr<FILE, int (*)(FILE*)> qemu(
      popen("qemu-system-$(uname -m) --version 2>/dev/null", "r"), pclose);
  std::array<char, 32> version{};
  const bool has_version =
      qemu && fscanf(qemu.get(), "QEMU emulator version %31s", version.data()) == 1;
  return has_version ? version.data() : "";
}

// No option works with every QEMU: 9.2 added reconnect-ms, and 10.2 removed reconnect.
std::string get_reconnect_option(const Invocation& invocation) {
  const bool is_explicit = invocation.has_option("qemu-version");
  const std::string text =
      is_explicit ? invocation.get_text("qemu-version") : detect_qemu_version();
  std::pair version(0U, 0U);
  const bool is_valid = sscanf(text.c_str(), "%4u.%4u", &version.first, &version.second) >= 1;
  if (is_explicit && !is_valid) throw_invalid_value("--qemu-version", text, "such as 7.2");
  return is_valid && version < std::pair(9U, 2U) ? "reconnect=1" : "reconnect-ms=1000";
}

// QEMU escapes a comma by doubling it. The argument is shell-quoted if necessary.
void print_qemu_arguments(size_t index, const std::string& socket, const std::string& reconnect) {
  const std::string id = index == 0 ? "madtun" : std::format("madtun{}", index);
  std::string chardev =
      "socket,id=" + id + ",path=" + escape_characters(socket, {{',', ",,"}}) + "," + reconnect;
  if (!boost::all(chardev, boost::is_alnum() || boost::is_any_of("/.,=_-"))) {
    chardev = "'" + escape_characters(chardev, {{'\'', R"('\'')"}}) + "'";
  }
  std::println("-chardev {} {}-device virtserialport,chardev={},name={}", chardev,
               index == 0 ? "-device virtio-serial-pci " : "", id, make_virtio_port_name(index));
}

void print_libvirt_channel(size_t index, const std::string& socket) {
  std::print(R"(<channel type="unix">
  <source mode="connect" path="{}">
    <reconnect enabled="yes" timeout="1"/>
  </source>
  <target type="virtio" name="{}"/>
</channel>
)",
             escape_characters(socket, {{'&', "&amp;"}, {'<', "&lt;"}, {'"', "&quot;"}}),
             make_virtio_port_name(index));
}

// An address ends in "BB:SS.F", which follows the PCI domain.
void print_libvirt_hostdev(const std::string& address) {
  const size_t bus = address.size() - 7;
  std::print(R"(<hostdev mode="subsystem" type="pci" managed="yes">
  <source>
    <address domain="0x{}" bus="0x{}" slot="0x{}" function="0x{}"/>
  </source>
</hostdev>
)",
             address.substr(0, bus - 1), address.substr(bus, 2), address.substr(bus + 3, 2),
             address.substr(bus + 6));
}

void check_vm_vfs(const std::vector<VfDetails>& vfs) {
  if (vfs.size() > kMaxVmChannels)
    throw UsageError(std::format("{} VFs exceed a VM's limit of {}", vfs.size(), kMaxVmChannels));
  AdapterList adapters;
  for (const VfDetails& vf : vfs) {
    adapters.push_back(Adapter{.name = vf.asked.contains("device_name")
                                           ? vf.asked.at("device_name").get<std::string>()
                                           : kDefaultDeviceName});
  }
  if (const std::string conflict = assign_device_names(adapters); !conflict.empty())
    throw std::runtime_error(conflict);
}

}  // namespace

void print_qemu_devices(const Invocation& invocation, const std::vector<VfDetails>& vfs) {
  check_vm_vfs(vfs);
  const std::string reconnect = get_reconnect_option(invocation);
  for (const auto& [index, vf] : std::views::enumerate(vfs)) {
    print_qemu_arguments(index, *vf.socket, reconnect);
    if (const auto address = parse_pci_address(vf.pci.value_or(""))) {
      std::println("-device vfio-pci,host={}", *address);
    }
  }
}

void print_libvirt_devices(const std::vector<VfDetails>& vfs) {
  check_vm_vfs(vfs);
  for (const auto& [index, vf] : std::views::enumerate(vfs)) {
    print_libvirt_channel(index, *vf.socket);
    if (const auto address = parse_pci_address(vf.pci.value_or("")))
      print_libvirt_hostdev(*address);
    if (vf.asked.contains("owner")) continue;
    print_warning(
        "vf " + vf.name +
        " has no owner, so a restart of madtund will disconnect a QEMU that does not run as "
        "root; make QEMU's user its owner");
  }
}

}  // namespace madtun
