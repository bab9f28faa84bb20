// The attributes of an id with which librdmacm finds the verbs device and configures the QP. Verbs
// has no VFs, so the GUID and every index are those of the physical port.
#pragma once

#include <netinet/in.h>
#include <rdma/rdma_user_cm.h>

#include "guest/rdmacm/ucma/cm_id.hpp"
#include "mad/sa_records.hpp"

namespace madtun::rdmacm {

inline constexpr uint8_t kOneReversiblePath = 0x81;  // For PathRecord::reversible_numpath.

// An rdma_ucm_query_path_resp with its only path.
struct QueryPathResponse {
  uint32_t num_paths;
  uint32_t reserved;
  ib_path_rec_data path_data;
};
// The flags of the only path of a connection.
inline constexpr uint32_t kPrimaryPathFlags = IB_PATH_GMP | IB_PATH_PRIMARY | IB_PATH_BIDIRECTIONAL;

// Each returns zero or an errno. The last argument must be zero-initialized.
int query_route(const CmId& id, rdma_ucm_query_route_resp& route);
int query_addresses(const CmId& id, rdma_ucm_query_addr_resp& response);
int query_gids(const CmId& id, rdma_ucm_query_addr_resp& response);
int query_path(const CmId& id, QueryPathResponse& response);
int init_qp_attr(CmId& id, uint32_t qp_state, ib_uverbs_qp_attr& attributes);
int init_ah_attr(const Port& port, const Path& path, ib_uverbs_ah_attr& attributes);

uint8_t get_path_bits(const Port& port, const Path& path);
void apply_path_record(VfHost& vf, const PathRecord& record, Path& path);
// Returns zero for RDMA_PS_IPOIB while the partition's broadcast group is unknown.
uint32_t get_default_qkey(const Port& port, const CmId& id);

}  // namespace madtun::rdmacm
