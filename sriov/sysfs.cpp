#include "sriov/sysfs.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <stdexcept>

#include "mad/text.hpp"
#include "os/fd.hpp"

namespace madtun {
namespace {

namespace fs = std::filesystem;

std::string read_attribute(const fs::path& file) {
  std::string line;
  std::getline(std::ifstream(file), line);
  return line;
}

void write_attribute(const fs::path& file, const std::string& text) {
  const Fd attribute(open(file.c_str(), O_WRONLY | O_CLOEXEC), file);
  if (write(attribute.get(), text.data(), text.size()) < 0) throw_errno(file);
}

std::string read_link_name(const fs::path& link) {
  std::error_code error_code;
  return fs::read_symlink(link, error_code).filename();
}

std::vector<fs::path> list_directory(const fs::path& directory) {
  std::vector<fs::path> entries;
  std::error_code error_code;
  for (fs::directory_iterator it(directory, error_code), end; it != end; it.increment(error_code)) {
    entries.push_back(it->path());
  }
  return entries;
}

}  // namespace

std::string get_physical_function(const fs::path& device) {
  return read_link_name(device / "physfn");
}

std::map<std::string, uint32_t> list_virtual_functions(const fs::path& device) {
  std::map<std::string, uint32_t> indexes;
  for (uint32_t index = 0;; ++index) {
    const std::string address = read_link_name(device / ("virtfn" + std::to_string(index)));
    if (address.empty()) return indexes;
    indexes[address] = index;
  }
}

std::vector<int> list_interfaces(const fs::path& device) {
  std::vector<int> interfaces;
  for (const fs::path& interface : list_directory(device / "net")) {
    const auto ifindex = parse_number(read_attribute(interface / "ifindex"));
    if (ifindex && ifindex == parse_number(read_attribute(interface / "iflink"))) {
      interfaces.push_back(static_cast<int>(*ifindex));
    }
  }
  return interfaces;
}

// The kernel names a representor's port "pf0vf1", or "c1pf0vf1" on an external controller.
bool is_in_switchdev_mode(const fs::path& device) {
  return std::ranges::any_of(list_directory(device / "net"), [](const fs::path& interface) {
    return read_attribute(interface / "phys_port_name").contains("vf");
  });
}

void read_driver(const fs::path& device, FunctionState& function) {
  function.driver = read_link_name(device / "driver");
  // The adapter's driver creates these directories. One is empty if its device is in another
  // network namespace.
  for (const char* const kind : {"net", "infiniband"}) {
    std::error_code error_code;
    if (!fs::is_directory(device / kind, error_code)) continue;
    function.has_host_driver = true;
    function.is_in_use |= list_directory(device / kind).empty();
  }
  if (function.is_ethernet()) {
    for (const fs::path& interface : list_directory(device / "net")) {
      const auto octets = parse_hex(read_attribute(interface / "address"));
      if (octets && octets->size() == sizeof(MacAddress)) {
        std::ranges::copy(*octets, function.driver_mac.emplace().begin());
      }
    }
  } else {
    for (const fs::path& adapter : list_directory(device / "infiniband")) {
      function.driver_guid = parse_guid(read_attribute(adapter / "node_guid"));
    }
  }
  // VFIO enables a function for as long as a process has it open.
  if (!function.has_host_driver && !function.driver.empty()) {
    function.is_in_use = read_attribute(device / "enable") != "0";
  }
}

// The driver's directory is addressed by name, not through the function's link, so the kernel
// rejects the write if another driver was bound since the function was read.
void rebind_driver(const fs::path& device, const std::string& driver) {
  // Unbinding would block until the guest closes the device.
  if (driver.contains("vfio")) {
    throw std::runtime_error("refusing to unbind the driver " + driver);
  }
  const fs::path directory = device.parent_path().parent_path() / "drivers" / driver;
  write_attribute(directory / "unbind", device.filename());
  write_attribute(directory / "bind", device.filename());
}

}  // namespace madtun
