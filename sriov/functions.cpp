#include "sriov/functions.hpp"

#include <stdexcept>
#include <system_error>

#include "sriov/rtnetlink.hpp"
#include "sriov/sysfs.hpp"

namespace madtun {
namespace {

std::filesystem::path get_device_path(const std::string& address) {
  return std::filesystem::path(kPciDevices) / address;
}

// Each of the physical function's virtual functions, by address, with its settings or a fault.
std::map<std::string, FunctionState> read_function_settings(const std::string& physical_address) {
  std::multimap<uint32_t, FunctionState> reported;
  FunctionState unreported{
      .fault = "has no network interface on " + physical_address + " to be set through",
      .remedy = "on InfiniBand, run: modprobe ib_ipoib"};
  try {
    if (is_in_switchdev_mode(get_device_path(physical_address))) {
      unreported = {
          .fault =
              "is on an adapter in switchdev mode, which refuses its VLAN, spoof checking "
              "and link settings",
          .remedy =
              "configure its representor and leave out pci, or run: devlink dev eswitch set pci/" +
              physical_address + " mode legacy"};
    } else {
      for (const int ifindex : list_interfaces(get_device_path(physical_address))) {
        reported.merge(read_settings(ifindex));
      }
    }
  } catch (const std::system_error& error) {
    reported.clear();
    unreported = {.fault = std::string("cannot be read: ") + error.what(),
                  .remedy = "see the kernel's log (dmesg)"};
  }
  std::map<std::string, FunctionState> functions;
  for (const auto& [address, index] : list_virtual_functions(get_device_path(physical_address))) {
    const auto it = reported.find(index);
    functions[address] = it != reported.end() ? it->second : unreported;
    // Configuring one port would leave the guest unrestricted on the other.
    if (reported.count(index) > 1) {
      functions[address] = {.fault = "has several ports", .remedy = "use a function that has one"};
    }
  }
  return functions;
}

}  // namespace

FunctionState FunctionReader::read(const std::string& address) {
  const std::filesystem::path device = get_device_path(address);
  const std::string physical_address = get_physical_function(device);
  std::error_code error_code;
  if (physical_address.empty() && std::filesystem::exists(device, error_code)) {
    const bool is_physical = std::filesystem::exists(device / "sriov_numvfs", error_code);
    return {.address = address,
            .exists = true,
            .fault = is_physical ? "is a physical function" : "is not an SR-IOV function",
            .remedy = "name a virtual function, as ls -l " + std::string(kPciDevices) + "/" +
                      (is_physical ? address : "*") + "/virtfn* lists them"};
  }
  if (!physical_address.empty() && !settings_.contains(address))
    settings_.merge(read_function_settings(physical_address));
  if (!settings_.contains(address)) {
    return {.address = address,
            .fault = "does not exist",
            .remedy =
                "check the address with lspci, or make the adapter's functions by writing "
                "their number to its sriov_numvfs"};
  }
  FunctionState function = settings_.at(address);
  function.address = address;
  function.exists = true;
  function.physical_function = physical_address;
  read_driver(device, function);
  return function;
}

void execute_step(const FunctionState& function, const FunctionStep& step) {
  try {
    if (step.kind == FunctionStep::Kind::rebind) {
      rebind_driver(get_device_path(function.address), function.driver);
    } else {
      write_setting(function, step);
    }
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(function.address + ": cannot " + to_string(step) + ": " +
                             error.what());
  }
}

}  // namespace madtun
