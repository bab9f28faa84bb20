#include "guest/umad/process.hpp"

#include <atomic>

namespace madtun {
namespace {

// The nodes form a list that only grows, so it is read without a lock.
struct DeviceNode {
  std::string link_address;
  DeviceNode* next;
  Device device{link_address};
};

constinit std::atomic<DeviceNode*> first_node = nullptr;

// No Device is called with `mutex` held, since a call may block.
struct DeviceRegistry {
  std::mutex mutex;  // Guards the other members, and changes of first_node.
  std::vector<std::string> listed_addresses;
  // By descriptor. An entry outlives its port, until the number is used for another port.
  std::map<int, Device*> port_devices;
};

// An error in one device must not affect the others.
void call_each_device(void (Device::*method)()) {
  for (DeviceNode* node = first_node; node != nullptr; node = node->next) {
    call_from_c([&] {
      (node->device.*method)();
      return 0;
    });
  }
}

[[gnu::destructor]] void flush_at_exit() { call_each_device(&Device::shut_down); }

// It is never destroyed, because other threads may still use it while the process exits.
DeviceRegistry& get_registry() {
  static DeviceRegistry* const registry = [] {
    auto* const new_registry = new DeviceRegistry;
    pthread_atfork(
        [] {
          get_registry().mutex.lock();
          call_each_device(&Device::before_fork);
        },
        [] {
          call_each_device(&Device::after_fork_in_parent);
          get_registry().mutex.unlock();
        },
        [] {
          call_each_device(&Device::after_fork_in_child);
          get_registry().mutex.unlock();
        });
    return new_registry;
  }();
  return *registry;
}

// The registry's mutex must be held.
Device& find_or_add_device(const std::string& link_address) {
  for (DeviceNode* node = first_node; node != nullptr; node = node->next) {
    if (node->link_address == link_address) return node->device;
  }
  first_node = new DeviceNode{link_address, first_node};
  return first_node.load()->device;
}

}  // namespace

Device& get_device(const std::string& link_address) {
  const std::scoped_lock lock(get_registry().mutex);
  return find_or_add_device(link_address);
}

std::vector<Device*> list_devices() {
  DeviceRegistry& registry = get_registry();
  const std::scoped_lock lock(registry.mutex);
  if (registry.listed_addresses.empty()) registry.listed_addresses = list_link_addresses();
  std::vector<Device*> devices;
  devices.reserve(registry.listed_addresses.size());
  for (const std::string& address : registry.listed_addresses) {
    devices.push_back(&find_or_add_device(address));
  }
  return devices;
}

int open_port(Device& device) {
  const int fd = device.open();
  DeviceRegistry& registry = get_registry();
  const std::scoped_lock lock(registry.mutex);
  registry.port_devices[fd] = &device;
  return fd;
}

Device* find_port_device(int fd) {
  DeviceNode* const node = first_node;
  if (node == nullptr) return nullptr;
  if (node->next == nullptr) return &node->device;
  DeviceRegistry& registry = get_registry();
  const std::scoped_lock lock(registry.mutex);
  const auto it = registry.port_devices.find(fd);
  return it != registry.port_devices.end() ? it->second : nullptr;
}

}  // namespace madtun
