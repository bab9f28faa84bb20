// Translates between ids and the CM of one VF: a program's calls become CM calls, and CM events
// become the events of ids.
#pragma once

#include "guest/rdmacm/cm/cm.hpp"
#include "guest/rdmacm/ucma/id_table.hpp"
#include "guest/rdmacm/ucma/port_table.hpp"

namespace madtun::rdmacm {

class CmBridge : Cm::Delegate {
 public:
  CmBridge(Device& device, VfHost& vf, Host& host, IdTable& ids, const PortTable& ports)
      : device_(device), vf_(vf), host_(host), ids_(ids), ports_(ports) {}

  // Each returns zero, or the errno that the kernel would return.
  int connect(CmId& id, const rdma_ucm_conn_param& parameters, const rdma_ucm_ece& ece);
  int accept(CmId& id, uint64_t uid, const rdma_ucm_conn_param& parameters,
             const rdma_ucm_ece& ece);
  int reject(CmId& id, uint16_t reason, Bytes private_data);
  int notify_established(CmId& id);
  int disconnect(CmId& id);

  // Responds to each pending DREQ. The router ends the other connections when the tunnel closes.
  void send_pending_dreps();
  Cm& get_cm() { return cm_; }

 private:
  QpParameters make_qp_parameters(const CmId& id, const rdma_ucm_conn_param& parameters,
                                  const rdma_ucm_ece& ece);
  rdma_ucm_event_resp make_sidr_rep_event(CmId& id, const CmSidrRep& rep);
  Time get_time() override { return vf_.get_time(); }
  uint32_t generate_random() override { return host_.generate_random(); }
  void send(const Path& path, const Mad& mad) override;
  Cm::Admission on_request(Connection& connection, const Mad& request) override;
  void on_event(const Connection& connection, CmEvent event, const Mad* cause) override;

  Device& device_;
  VfHost& vf_;
  Host& host_;
  IdTable& ids_;
  const PortTable& ports_;
  Cm cm_{*this};
};

}  // namespace madtun::rdmacm
