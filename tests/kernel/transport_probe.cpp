// transport_probe SENDER RECEIVER ud|multicast|rc FAULT
//
// Sends one message in partition 0x0010 from the adapter SENDER to the adapter RECEIVER. FAULT
// names the parameter that is wrong at the sender, or is "none". It prints the number of completed
// receives and of delivered bytes, and the status of the send.
#include <endian.h>
#include <infiniband/verbs.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <string_view>
#include <vector>

namespace {

constexpr uint16_t kPkey = 0x8010, kMlid = 0xc123;
constexpr uint32_t kQkey = 7, kMulticastQpn = 0xffffff;
constexpr uint32_t kPathMtu = 1024, kPortMtu = 2048;
constexpr ibv_gid kMgid{.raw = {0xff, 0x12, 0x40, 0x1b}};
constexpr char kPayloadByte = 'x';

void check_success(bool has_succeeded, const char* operation) {
  if (has_succeeded) return;
  std::perror(operation);
  std::exit(1);
}

ibv_context* open_device(std::string_view name) {
  for (ibv_device** device = ibv_get_device_list(nullptr); *device != nullptr; ++device) {
    if (name == ibv_get_device_name(*device)) return ibv_open_device(*device);
  }
  return nullptr;
}

struct Endpoint {
  Endpoint(std::string_view device, ibv_qp_type type) : context(open_device(device)) {
    check_success(context != nullptr, "ibv_open_device");
    ibv_pd* const pd = ibv_alloc_pd(context);
    region = ibv_reg_mr(pd, buffer.data(), buffer.size(),
                        IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
    cq = ibv_create_cq(context, 2, nullptr, nullptr, 0);
    ibv_qp_init_attr attributes{
        .send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1, 0}, .qp_type = type, .sq_sig_all = 1};
    qp = ibv_create_qp(pd, &attributes);
    check_success(region != nullptr && qp != nullptr, "ibv_reg_mr and ibv_create_qp");
    check_success(ibv_query_port(context, 1, &port) == 0 && ibv_query_gid(context, 1, 0, &gid) == 0,
                  "ibv_query_port and ibv_query_gid");
  }

  ibv_sge make_sge(uint32_t length) const {
    return {reinterpret_cast<uintptr_t>(buffer.data()), length, region->lkey};
  }

  std::array<char, 2 * kPortMtu> buffer{};
  ibv_context* context;
  ibv_mr* region;
  ibv_cq* cq;
  ibv_qp* qp;
  ibv_port_attr port{};
  ibv_gid gid{};
};

ibv_ah_attr make_address(uint16_t lid, ibv_gid gid, std::string_view fault) {
  if (fault == "DLID") ++lid;
  if (fault == "DGID") gid.raw[15] ^= 1;
  return {.grh = {.dgid = gid}, .dlid = lid, .is_global = 1, .port_num = 1};
}

uint32_t get_destination_qpn(const Endpoint& peer, std::string_view fault) {
  return peer.qp->qp_num + (fault == "QPN" ? 1000 : 0);
}

void activate_qp(const Endpoint& local, const Endpoint& peer, std::string_view fault) {
  const int pkey_index = ibv_get_pkey_index(local.context, 1, htobe16(kPkey));
  ibv_qp_attr attributes{.path_mtu = fault == "MTU" ? IBV_MTU_512 : IBV_MTU_1024,
                         .qkey = kQkey,
                         .sq_psn = fault == "PSN" ? 1U : 0U,
                         .dest_qp_num = get_destination_qpn(peer, fault),
                         .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
                         .ah_attr = make_address(peer.port.lid, peer.gid, fault),
                         .pkey_index = static_cast<uint16_t>(fault == "P_Key" ? 0 : pkey_index),
                         .port_num = 1,
                         .timeout = 10,
                         .retry_cnt = 1};
  const auto move_to = [&](ibv_qp_state state, int ud_mask, int rc_mask) {
    attributes.qp_state = state;
    const int mask = IBV_QP_STATE | (local.qp->qp_type == IBV_QPT_RC ? rc_mask : ud_mask);
    check_success(ibv_modify_qp(local.qp, &attributes, mask) == 0, "ibv_modify_qp");
  };
  move_to(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY,
          IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
  move_to(IBV_QPS_RTR, 0,
          IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
              IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
  move_to(IBV_QPS_RTS, IBV_QP_SQ_PSN,
          IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
              IBV_QP_MAX_QP_RD_ATOMIC);
}

// RC writes with immediate data, so that the R_Key is checked and a receive is consumed.
ibv_send_wr make_rc_request(const Endpoint& sender, const Endpoint& receiver,
                            std::string_view fault) {
  return {.opcode = IBV_WR_RDMA_WRITE_WITH_IMM,
          .wr = {.rdma = {receiver.make_sge(0).addr,
                          (fault == "R_Key" ? sender : receiver).region->rkey}}};
}

ibv_send_wr make_ud_request(const Endpoint& sender, const Endpoint& receiver, bool is_multicast,
                            std::string_view fault) {
  ibv_ah_attr address = is_multicast ? make_address(kMlid, kMgid, fault)
                                     : make_address(receiver.port.lid, receiver.gid, fault);
  return {.opcode = IBV_WR_SEND,
          .wr = {.ud = {ibv_create_ah(sender.qp->pd, &address),
                        is_multicast ? kMulticastQpn : get_destination_qpn(receiver, fault),
                        fault == "Q_Key" ? kQkey + 1 : kQkey}}};
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string_view> args(argv + 1, argv + argc);
  const std::string_view transport = args.at(2), fault = args.at(3);
  const ibv_qp_type type = transport == "rc" ? IBV_QPT_RC : IBV_QPT_UD;
  Endpoint sender(args[0], type), receiver(args[1], type);
  activate_qp(sender, receiver, fault);
  activate_qp(receiver, sender, "none");
  if (transport == "multicast") {
    check_success(ibv_attach_mcast(receiver.qp, &kMgid, kMlid) == 0, "ibv_attach_mcast");
  }

  ibv_sge destination = receiver.make_sge(receiver.buffer.size());
  ibv_recv_wr receive{.sg_list = &destination, .num_sge = 1};
  ibv_recv_wr* failed_receive = nullptr;
  check_success(ibv_post_recv(receiver.qp, &receive, &failed_receive) == 0, "ibv_post_recv");

  sender.buffer.fill(kPayloadByte);
  const uint32_t length = type == IBV_QPT_UD && fault == "MTU" ? kPortMtu + 1 : kPathMtu + 1;
  ibv_sge source = sender.make_sge(length);
  ibv_send_wr send = type == IBV_QPT_RC
                         ? make_rc_request(sender, receiver, fault)
                         : make_ud_request(sender, receiver, transport == "multicast", fault);
  send.sg_list = &source;
  send.num_sge = 1;
  ibv_send_wr* failed_send = nullptr;
  check_success(ibv_post_send(sender.qp, &send, &failed_send) == 0, "ibv_post_send");

  // The module has finished the transfer when the send completes.
  ibv_wc sent{}, received{};
  while (ibv_poll_cq(sender.cq, 1, &sent) == 0) sched_yield();
  std::printf("%d receives, %td bytes, %s\n", ibv_poll_cq(receiver.cq, 1, &received),
              std::ranges::count(receiver.buffer, kPayloadByte), ibv_wc_status_str(sent.status));
}
