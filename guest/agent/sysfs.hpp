// The sysfs files by which libibumad finds and describes the VFs. The machine's physical devices
// remain visible. All methods are thread-safe.
#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "guest/sysfs/overlay.hpp"
#include "mad/port.hpp"

namespace madtun {

class Sysfs {
 public:
  Sysfs();

  // `index` is the number of a VF's channel. Returns the name for its device node. Physical nodes
  // are numbered from umad0, so it uses the highest free number.
  std::string add_device(size_t index);
  // The device node must exist.
  void write_device(size_t index, const Port& port);
  void sync_physical_devices();

 private:
  struct VfDevice {
    std::string umad_name;
    std::string name;  // Empty until the first write.
    std::optional<Port> port;
  };

  void write_all_devices();

  std::mutex mutex_;
  Overlay devices_;
  Overlay nodes_;
  std::map<size_t, VfDevice> vfs_;  // By index.
  int last_umad_number_;
  std::string logged_conflict_;
};

}  // namespace madtun
