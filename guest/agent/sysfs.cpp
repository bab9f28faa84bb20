#include "guest/agent/sysfs.hpp"

#include <infiniband/umad.h>
#include <linux/magic.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>

#include <iostream>

#include "guest/device_names.hpp"
#include "guest/sysfs/device_tree.hpp"

namespace madtun {
namespace {

namespace fs = std::filesystem;

// An agent that was killed may have left its tmpfs mounted.
fs::path unmount_stale_overlay(fs::path directory) {
  for (struct statfs filesystem{};
       statfs(directory.c_str(), &filesystem) == 0 && filesystem.f_type == TMPFS_MAGIC;) {
    if (umount2(directory.c_str(), MNT_DETACH) < 0) break;
  }
  if (fs::exists(directory)) return directory;
  throw std::runtime_error(directory.string() + " does not exist (run: modprobe ib_umad)");
}

}  // namespace

Sysfs::Sysfs()
    : devices_(unmount_stale_overlay("/sys/class/infiniband")),
      nodes_(unmount_stale_overlay("/sys/class/infiniband_mad")),
      last_umad_number_(UMAD_MAX_PORTS) {
  sync_physical_devices();
  write_attribute(nodes_.get_path() / IB_UMAD_ABI_FILE, std::to_string(IB_UMAD_ABI_VERSION));
}

std::string Sysfs::add_device(size_t index) {
  const std::scoped_lock lock(mutex_);
  while (last_umad_number_ > 0) {
    const std::string name = "umad" + std::to_string(--last_umad_number_);
    if (!fs::exists(nodes_.get_path() / name)) return vfs_[index].umad_name = name;
  }
  throw std::runtime_error("all " + std::to_string(UMAD_MAX_PORTS) + " umad numbers are in use");
}

void Sysfs::sync_physical_devices() {
  const std::scoped_lock lock(mutex_);
  devices_.sync_device_links();
  nodes_.sync_device_links();
}

void Sysfs::write_device(size_t index, const Port& port) {
  const std::scoped_lock lock(mutex_);
  if (vfs_.at(index).port == port) return;
  vfs_.at(index).port = port;
  write_all_devices();
}

// A change of one VF's name can change the others'.
void Sysfs::write_all_devices() {
  AdapterList adapters(vfs_.rbegin()->first + 1);
  for (const auto& [index, vf] : vfs_) adapters[index] = vf.port.transform(make_vf_adapter);
  // A physical device keeps its name, because programs may be using it.
  const std::string conflict = assign_device_names(adapters, devices_.get_linked_names());
  if (std::exchange(logged_conflict_, conflict) != conflict && !conflict.empty()) {
    std::cerr << "madtun-agent: " + conflict + "\n";
  }
  for (const auto& [index, vf] : vfs_) {
    if (!vf.name.empty() && vf.name != adapters[index]->name)
      fs::remove_all(devices_.get_path() / vf.name);
  }
  for (auto& [index, vf] : vfs_) {
    if (!adapters[index]) continue;
    vf.name = adapters[index]->name;
    const fs::path node = nodes_.get_path() / vf.umad_name;
    if (struct stat status{}; stat(("/dev/infiniband/" + vf.umad_name).c_str(), &status) == 0) {
      write_attribute(node / "dev", std::to_string(major(status.st_rdev)) + ":" +
                                        std::to_string(minor(status.st_rdev)));
    }
    write_device_tree(devices_.get_path() / vf.name, *adapters[index]);
    write_attribute(node / SYS_IB_MAD_PORT, std::to_string(adapters[index]->port_number));
    write_attribute(node / SYS_IB_MAD_DEV, vf.name);
  }
}

}  // namespace madtun
