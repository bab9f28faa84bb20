// An adapter's attributes from libibumad and sysfs. Reading either can block.
#pragma once

#include <infiniband/umad.h>

#include <filesystem>
#include <fstream>
#include <string>

#include "mad/port.hpp"

namespace madtun {

class UmadCa {
 public:
  explicit UmadCa(const std::string& device) : is_valid_(umad_get_ca(device.c_str(), &ca_) == 0) {}
  UmadCa(const UmadCa&) = delete;
  UmadCa& operator=(const UmadCa&) = delete;
  ~UmadCa() {
    if (is_valid_) umad_release_ca(&ca_);
  }

  explicit operator bool() const { return is_valid_; }
  const umad_ca_t* operator->() const { return &ca_; }
  Guid get_node_guid() const { return Guid(be64toh(ca_.node_guid)); }
  // Null if there is none.
  const umad_port_t* find_port(int number) const {
    return is_valid_ && number >= 0 && number < UMAD_CA_MAX_PORTS ? ca_.ports[number] : nullptr;
  }

 private:
  umad_ca_t ca_{};
  bool is_valid_;
};

inline LinkLayer get_link_layer(const umad_port_t& port) {
  return std::string_view(port.link_layer) == "Ethernet" ? LinkLayer::ethernet
                                                         : LinkLayer::infiniband;
}

inline std::filesystem::path get_sysfs_path(const std::string& device) {
  return std::filesystem::path(SYS_INFINIBAND) / device;
}

// Empty if the file cannot be read.
inline std::string read_first_line(const std::filesystem::path& file) {
  std::string line;
  std::getline(std::ifstream(file), line);
  return line;
}

}  // namespace madtun
