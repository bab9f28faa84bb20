// The Container Device Interface spec that gives a container a VF.
#pragma once

#include <string>
#include <vector>

#include "control/protocol.hpp"

namespace madtun {

// These paths are relative to the library directory.
inline constexpr const char* kUmadLibrary = "madtun/libibumad.so.3";
inline constexpr const char* kRdmaCmLibrary = "libmadtun-rdmacm.so";
inline constexpr const char* kCdiHook = "madtun/madtun-cdi-hook";
inline constexpr const char* kUmadPreloadList = "madtun/umad.preload";
inline constexpr const char* kRdmaCmPreloadList = "madtun/rdmacm.preload";

// guest/CMakeLists.txt writes these two paths into the preload lists.
inline constexpr const char* kContainerUmadLibrary = "/run/madtun/libmadtun-umad.so";
inline constexpr const char* kContainerRdmaCmLibrary = "/run/madtun/libmadtun-rdmacm.so";

// The library is found relative to this program, so that it works in a build tree too.
std::string find_guest_library(const char* name);

struct CdiVf {
  std::string name;
  std::string adapter;  // Empty unless rdma_cm is set. Guests get this adapter's uverbs device.
};

// Returns whether `name` is valid as a CDI device name and as one path component. Otherwise appends
// a warning.
bool check_cdi_name(const std::string& name, std::vector<std::string>& warnings);

// The spec has a device for each VF. Runtimes reject the whole spec if one device name is invalid,
// so a VF that fails check_cdi_name() is omitted.
//
// A container may be given any number of devices, from one spec or from several. Each device mounts
// its own directory and has its own hook, and the first hook combines them all, in the order of the
// hooks. So a caller may change the spec's kind and add edits, but must keep the hooks.
Json make_cdi_spec(const std::string& runtime_dir, const std::vector<CdiVf>& vfs,
                   std::vector<std::string>& warnings);

}  // namespace madtun
