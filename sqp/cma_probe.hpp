// Queries the kernel's RDMA-CM for the ToS and the service levels that it uses.
//
// default_roce_tos is in configfs, and only while root has created the device's directory there. A
// driver's map from priorities to traffic classes is in no file. Both are in the path record of a
// resolved route, which any user may request. The route is a loopback one, so no packet is sent.
#pragma once

#include "sqp/interfaces.hpp"

namespace madtun {

inline constexpr const char* kUcmaDevicePath = "/dev/infiniband/rdma_cm";

struct CmaDefaults {
  uint8_t tos = 0;
  ServiceLevels service_levels{};
};

// `source` must identify the interface `ifindex`: it is link-local, or no other interface has it.
// Returns nullopt if rdma_ucm is unavailable, or if the kernel selects another device. Can block.
std::optional<CmaDefaults> probe_cma(const Gid& source, uint32_t ifindex, Guid node_guid);

}  // namespace madtun
