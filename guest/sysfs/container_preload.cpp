#include "guest/sysfs/container_preload.hpp"

#include <sys/mount.h>

#include <vector>

#include "control/cdi.hpp"
#include "guest/sysfs/device_tree.hpp"
#include "guest/sysfs/overlay.hpp"
#include "os/files.hpp"

namespace madtun {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxPreloadListSize = size_t{1} << 20;

// Returns the regular files in `directory` whose names start with `prefix`.
std::vector<Fd> open_files(const fs::path& directory, std::string_view prefix) {
  std::vector<Fd> files;
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(directory, ignored)) {
    if (!entry.path().filename().string().starts_with(prefix)) continue;
    Fd file = open_without_symlinks(entry.path());
    if (file && fs::is_regular_file(get_descriptor_path(file))) files.push_back(std::move(file));
  }
  return files;
}

}  // namespace

void merge_preload_lists(const fs::path& root, bool has_rdma_cm) {
  const fs::path scratch_path =
      root / fs::path(kContainerUmadLibrary).parent_path().relative_path();
  const Fd etc = open_without_symlinks(root / "etc");
  const Fd list = open_without_symlinks(root / "etc/ld.so.preload");
  if (!etc || !list || !open_without_symlinks(scratch_path)) return;
  isolate_mount(scratch_path);
  isolate_mount(root / "etc/ld.so.preload");
  const Overlay scratch(scratch_path);

  // A bind mount of /etc lacks the spec's mount, so it has the image's file.
  make_directories(scratch_path / "etc");
  bind_mount(get_descriptor_path(etc), scratch_path / "etc");
  std::string text = has_rdma_cm ? std::string(kContainerRdmaCmLibrary) + "\n" : "";
  text += kContainerUmadLibrary;
  if (const Fd original = open_without_symlinks(scratch_path / "etc/ld.so.preload")) {
    text += "\n" + read_file(get_descriptor_path(original), kMaxPreloadListSize).value_or("");
  }
  while (text.ends_with('\n')) text.pop_back();
  if (read_file(get_descriptor_path(list), kMaxPreloadListSize) == text + "\n") return;
  write_attribute(scratch_path / "list", text);
  // The bind mount inherits this flag.
  if (mount(nullptr, scratch_path.c_str(), nullptr, MS_REMOUNT | MS_BIND | MS_RDONLY, nullptr) <
      0) {
    throw_errno("cannot make " + scratch_path.string() + " read-only");
  }
  bind_mount(scratch_path / "list", get_descriptor_path(list));
}

void replace_musl_library(const fs::path& root) {
  const Fd library = open_without_symlinks(root / fs::path(kContainerUmadLibrary).relative_path());
  const bool is_musl = !open_files(root / "lib", "ld-musl-").empty() ||
                       !open_files(root / "usr/lib", "ld-musl-").empty();
  if (!library || !is_musl) return;
  for (const char* directory : {"lib", "usr/local/lib", "usr/lib"}) {  // musl's search path.
    for (const Fd& file : open_files(root / directory, "libibumad.so.3")) {
      isolate_mount(root / directory);
      bind_mount(get_descriptor_path(library), get_descriptor_path(file));
    }
  }
}

}  // namespace madtun
