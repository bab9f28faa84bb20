// Makes the programs of a container load the guest libraries, whatever their environment.
//
// `root` is the canonical path of the container's root directory, which has the CDI spec's mounts.
#pragma once

#include <filesystem>

namespace madtun {

// Mounts an /etc/ld.so.preload that lists the guest libraries, and then the image's own entries.
// The spec's mount at that path hides the image's file, and is only that of the last device.
void merge_preload_lists(const std::filesystem::path& root, bool has_rdma_cm);

// musl has no /etc/ld.so.preload. So in such an image, this mounts the guest library over
// libibumad.
void replace_musl_library(const std::filesystem::path& root);

}  // namespace madtun
