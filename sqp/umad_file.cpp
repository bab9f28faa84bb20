#include "sqp/umad_file.hpp"

#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <system_error>

#include "mad/cm_steering.hpp"
#include "mad/umad_address.hpp"

// The kernel routes a response by its TID, and never compares a MAD's class with its agent's. So a
// few agents send every class, and no guest can use up the descriptor's 32.
//
// An agent's own class matters in one way. Kernels since mid-2025 limit how many SA, CM and SMP
// requests an agent has outstanding, and hold back the rest, whose timeouts do not run meanwhile.
// With the default recv_queue_size of 512, an agent of class SA gets 16, one of class CM or an SMP
// class 128, and any other has no limit. The router has windows of its own, for each VF, and one
// VF's unanswered requests must not hold back another's. So QP1's agents are of classes that have
// no limit. QP0 takes none of those, so it gets more agents as they fill.
namespace madtun {
namespace {

constexpr AgentKey kRmppAgent{UMAD_CLASS_DEVICE_MGMT, 1};
constexpr AgentKey kPlainAgent{UMAD_CLASS_PERF_MGMT, 1};
constexpr AgentKey kSmpAgent{UMAD_CLASS_SUBN_DIRECTED_ROUTE, 1};
constexpr size_t kMaxSmpAgents = UMAD_CA_MAX_AGENTS - 3;  // Reserves the two above and a listener.
constexpr size_t kGuaranteedSmpWindow = 16;               // With the least recv_queue_size, 64.

}  // namespace

UmadFile::UmadFile(const PortName& name)
    : port_id_(umad_open_port(name.device.c_str(), name.number)) {
  if (port_id_ < 0) {
    throw std::runtime_error("cannot open port " + name.to_string() + " (" + std::strerror(errno) +
                             "): is ib_umad loaded, and may this user open /dev/infiniband/umad*?");
  }
  fd_ = umad_get_fd(port_id_);
}

UmadFile::~UmadFile() { umad_close_port(port_id_); }

bool UmadFile::is_kernel_device() const {
  struct stat status{};
  return fstat(fd_, &status) == 0 && S_ISCHR(status.st_mode);
}

int UmadFile::add_agent(const Registration& registration) const {
  const AgentKey& key = registration.agent_key;
  umad_reg_attr attributes{
      .mgmt_class = key.mgmt_class,
      .mgmt_class_version = key.class_version,
      .method_mask = {registration.methods.low, registration.methods.high},
      .oui = key.oui.value(),
      .rmpp_version = static_cast<uint8_t>(get_rmpp_header_size(key.mgmt_class) != 0)};
  uint32_t agent = 0;
  errno = umad_register2(port_id_, &attributes, &agent);
  return errno == 0 ? static_cast<int>(agent) : -1;
}

bool UmadFile::has_qp(uint32_t qp) {
  const AgentKey& key = qp == kSmiQp ? kSmpAgent : kPlainAgent;
  return select_sending_agent(key.mgmt_class) >= 0 || errno != EPROTONOSUPPORT;
}

bool UmadFile::listen(const Registration& registration) {
  if (listening_agent_ >= 0 && registration == listening_) return true;
  if (listening_agent_ >= 0) umad_unregister(port_id_, listening_agent_);
  listening_agent_ = add_agent(registration);
  const bool is_granted = listening_agent_ >= 0;
  if (is_granted) listening_ = registration;
  if (!is_granted && listening_.methods) listening_agent_ = add_agent(listening_);
  return is_granted;
}

int UmadFile::select_smp_agent() {
  const auto least_loaded = std::ranges::min_element(smp_agents_, {}, &SmpAgent::outstanding_count);
  const int id = smp_agents_.empty() ? -1 : least_loaded->id;
  if (id >= 0 && (least_loaded->outstanding_count < kGuaranteedSmpWindow ||
                  smp_agents_.size() == kMaxSmpAgents)) {
    return id;
  }
  const int new_id = add_agent({kSmpAgent});
  return new_id < 0 ? id : smp_agents_.emplace_back(SmpAgent{new_id}).id;
}

UmadFile::SmpAgent* UmadFile::find_smp_agent(int id) {
  const auto it = std::ranges::find(smp_agents_, id, &SmpAgent::id);
  return it == smp_agents_.end() ? nullptr : &*it;
}

int UmadFile::select_sending_agent(uint8_t mgmt_class) {
  if (is_smp_class(mgmt_class)) return select_smp_agent();
  const bool has_rmpp = get_rmpp_header_size(mgmt_class) != 0;
  int& agent = has_rmpp ? rmpp_agent_ : plain_agent_;
  if (agent < 0) agent = add_agent({has_rmpp ? kRmppAgent : kPlainAgent});
  return agent;
}

void* UmadFile::get_buffer(size_t mad_size) {
  const size_t word_count = (sizeof(ib_user_mad) + std::max(mad_size, kMadSize) + 7) / 8;
  if (buffer_.size() != word_count) buffer_ = std::vector<uint64_t>(word_count);
  return buffer_.data();
}

bool UmadFile::send(const WireAddress& address, const Mad& mad, Milliseconds timeout) {
  const bool as_listener = listening_agent_ >= 0 && needs_listening_agent(mad);
  return send_via_agent(
      as_listener ? listening_agent_ : select_sending_agent(mad.header().mgmt_class), address,
      mad.is_rmpp() ? mad.bytes() : mad.view<Octets<kMadSize>>(), timeout);
}

// The kernel does not modify the RMPP header if the agent is registered without RMPP.
bool UmadFile::send_first_segment(const WireAddress& address, Mad mad) {
  mad.write_rmpp_header();
  return send_via_agent(select_sending_agent(UMAD_CLASS_PERF_MGMT), address,
                        mad.view<Octets<kMadSize>>(), 0ms);
}

bool UmadFile::send_via_agent(int agent, const WireAddress& address, Bytes bytes,
                              Milliseconds timeout) {
  if (agent < 0) {
    errno = EINVAL;  // receive() reports a failed device.
    return false;
  }
  void* const umad = get_buffer(bytes.size());
  *static_cast<ib_user_mad*>(umad) = {.addr = to_umad(address)};
  umad_get_mad_addr(umad)->qkey = htobe32(UMAD_QKEY);
  std::memcpy(umad_get_mad(umad), bytes.data(), bytes.size());
  if (umad_send(port_id_, agent, umad, static_cast<int>(bytes.size()),
                static_cast<int>(timeout.count()), 0) != 0) {
    return false;
  }
  if (SmpAgent* const smp = find_smp_agent(agent); smp != nullptr && timeout > 0ms) {
    ++smp->outstanding_count;
  }
  return true;
}

bool UmadFile::receive(WirePacket& packet) {
  for (int length = kMadSize;;) {
    void* const umad = get_buffer(length);
    const int result = umad_recv(port_id_, umad, &length, 0);
    if (result == -ENOSPC) continue;  // `length` is now the required size.
    if (result == -EAGAIN || result == -EINTR) return false;
    if (result < 0) throw std::system_error(-result, std::generic_category(), "umad_recv");
    // An SMP agent receives only responses and timeouts of its own requests.
    if (SmpAgent* const smp = find_smp_agent(result)) --smp->outstanding_count;
    packet.address = from_umad<WireAddress>(*umad_get_mad_addr(umad));
    packet.timed_out = umad_status(umad) != 0;
    packet.unsent_by.reset();
    packet.mad.assign(
        {static_cast<const uint8_t*>(umad_get_mad(umad)), static_cast<size_t>(length)});
    if (result == listening_agent_ && listening_.agent_key == kSteeredCmAgent)
      packet.mad.header().class_version = kCmVersion;
    // The kernel also returns a response that was not acknowledged. It is skipped, because its TID
    // is the requester's and could match a local request.
    if (!packet.timed_out || !packet.mad.header().is_response()) return true;
    length = kMadSize;
  }
}

}  // namespace madtun
