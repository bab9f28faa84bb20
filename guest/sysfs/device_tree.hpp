// A VF's directory of /sys/class/infiniband, as ordinary files with the kernel's names and formats.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "guest/link.hpp"

namespace madtun {

// Atomically replaces `file` with `text` and a newline. The file is world-readable.
void write_attribute(const std::filesystem::path& file, const std::string& text);

// Creates or updates `directory`.
void write_device_tree(const std::filesystem::path& directory, const Adapter& adapter);

// The device tree that the service maintains in the directory of a VF's socket. Its path is
// independent of the device name, so a link to it stays valid when `device_name` changes.
class VfTree {
 public:
  explicit VfTree(const std::filesystem::path& socket) : socket_directory_(socket.parent_path()) {}

  std::filesystem::path get_directory() const { return socket_directory_ / "sysfs"; }
  // With `rdma_cm`, it has the port's `gids` and, on InfiniBand, its `pkeys` again, by their
  // physical indexes. The entries that are not the VF's are zero.
  std::filesystem::path get_verbs_directory() const { return get_directory() / ".verbs"; }
  bool exists() const;
  // Returns a Port with only the fields that assign_device_names() reads, or nullopt until the tree
  // is complete.
  std::optional<Port> read_names() const;
  void write(const Port& view) const;
  // Sets the port's state to DOWN, if there is a tree.
  void mark_port_down() const;
  void remove() const;

 private:
  std::filesystem::path get_name_path() const { return socket_directory_ / "device_name"; }
  std::filesystem::path get_physical_port_path() const { return get_verbs_directory() / "port"; }
  void write_verbs_tables(const Port& view) const;

  std::filesystem::path socket_directory_;
};

}  // namespace madtun
